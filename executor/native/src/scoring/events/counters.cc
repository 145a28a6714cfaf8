// Folds single events into a counter, and reads it for single queries.
#include "scoring/events/counters.h"

#include "features/fold.h"

namespace slotgraph {
namespace {

constexpr size_t kFewEvents = 32;  // which a query folds afresh

}  // namespace

Counter::Counter(Part described, Part shared, size_t number, std::array<size_t, 3> sizes)
    : number_(number), delay_(shared("delay")), expiry_(shared("expiry")), unit_(described("unit")), mean_(shared("mean")),
      deviation_(shared("deviation")), stored_(described("keys").Map()) {
  for (const Part each : described("streams").Items()) {
    Stream stream{static_cast<Source>(each("source").Below(kSources)), {}, each("rates").Items<double>(), each("prior"), each("clock"),
                  each("means"), each("shares"), each("recency"), each("same"), width_, 0, {}};
    for (const Part column : each("columns").Items()) stream.columns.push_back(column.Below(sizes[stream.source == kColumn ? 2 : 1]));
    const bool is_latest = stream.source == kPositives;
    const int64_t count = is_latest ? stream.columns.size() : stream.rates.size(), room = shared("width").Below(INT32_MAX);
    const auto fits = [&](int64_t first, int64_t size) { return first <= room - size; };
    Expect(fits(stream.recency, 1) && (is_latest ? stream.same >= 0 && fits(stream.same, count) : fits(stream.means, count) && fits(stream.shares, count)),
           "a counter does not fit its feed");
    Expect(stream.source != kColumn || stream.columns.size() == 1, "a counter lacks its column");
    stream.means = std::max<int64_t>(stream.means, -1), stream.shares = std::max<int64_t>(stream.shares, -1);
    width_ += stream.width = 1 + (is_latest ? count : 2 * count);
    stream.stored = each("state").Array<double>(stored_->keys().size() * stream.width);
    streams_.push_back(std::move(stream));
  }
}

void Counter::CopyStored(uint64_t key, double* state) const {
  const int64_t row = stored_->Find(key);
  for (const Stream& stream : streams_) {
    if (row >= 0) std::copy_n(stream.stored.data + row * stream.width, stream.width, state + stream.start);
    else std::fill_n(state + stream.start, stream.width, 0.0), state[stream.start] = -INFINITY;
  }
}

Counter::Slot& Counter::SlotOf(uint64_t key) {
  const auto [found, is_new] = slots_.try_emplace(key);
  if (is_new) found->second.state.resize(width_), CopyStored(key, found->second.state.data());
  return found->second;
}

std::pair<double, double> Counter::WeightAndValue(const Stream& stream, const Event& event) const {
  switch (stream.source) {
    case kEvents: return {1, 1};
    case kLabels: return {event.weight, (event.label - mean_) / deviation_};
    case kPositives: return {event.label > 0, 0};
    default: return {std::isnan(event.averaged[stream.columns[0]]) ? 0 : std::max(event.weight, 1.0), event.averaged[stream.columns[0]]};
  }
}

// Calls use(folder) with a fold whose only event, and only query, is this one.
template <typename Use>
void Counter::WithFolder(const Stream& stream, double* state, double* clock, const Event& event, double weight, double value, float* seen, Use use) const {
  const Timed timed{state + stream.start, static_cast<int64_t>(stream.width), &event.time, &weight, &event.time, *clock, expiry_, delay_ * stream.is_delayed(), unit_, seen, 0};
  const auto run = [&](auto folder) { use(folder), *clock = folder.clock; };
  if (stream.source != kPositives) return run(DecayedSums{timed, &value, stream.rates.data(), stream.rates.size(), stream.prior, stream.means, stream.shares, stream.recency});
  std::vector<double> values;
  for (const size_t column : stream.columns) values.push_back(event.compared[column]);
  run(LatestValues{timed, values.data(), values.data(), stream.same, stream.recency});
}

void Counter::Add(const Stream& stream, double* state, double* clock, const Event& event, std::pair<double, double> weighed) const {
  if (weighed.first > 0) WithFolder(stream, state, clock, event, weighed.first, weighed.second, nullptr, [](auto& folder) { folder.Add(0, 0); });
}

void Counter::Hold(const Event& event) {
  Slot& slot = SlotOf(event.keys[number_]);
  const auto is_later = [](double time, const Event* other) { return time < other->time; };
  slot.waiting.insert(std::upper_bound(slot.waiting.begin() + slot.first, slot.waiting.end(), event.time, is_later), &event);
}

void Counter::Fold(const Event& event, bool is_delayed) {
  Slot& slot = SlotOf(event.keys[number_]);
  for (Stream& stream : streams_) {
    if (stream.is_delayed() == is_delayed) Add(stream, slot.state.data(), &stream.clock, event, WeightAndValue(stream, event));
  }
  if (!is_delayed || slot.first == slot.waiting.size() || slot.waiting[slot.first] != &event) return;
  if (2 * ++slot.first >= slot.waiting.size()) slot.waiting = {slot.waiting.begin() + std::exchange(slot.first, 0), slot.waiting.end()};
}

void Counter::Correct(const Event& before, const Event& after) {
  constexpr double kNoWeight = 0x1p-200;  // with which a sum changes, and its weight does not
  Slot& slot = SlotOf(after.keys[number_]);
  for (Stream& stream : streams_) {
    const auto had = WeightAndValue(stream, before), has = WeightAndValue(stream, after);
    if (!stream.is_delayed() || had == has) continue;
    Add(stream, slot.state.data(), &stream.clock, after, had.first > 0 ? std::pair(kNoWeight, had.first * (has.second - had.second) / kNoWeight) : has);
  }
}

void Counter::AddInView(const Slot& slot, const Stream& stream, const Event& query, double watermark, double* state, double* clock) const {
  const double delay = delay_ * stream.is_delayed();
  const auto in_view_at = [&](double moment) -> size_t {
    const auto is_in_view = [&](const Event* event) { return IsInView(event->time, moment, delay); };
    return std::partition_point(slot.waiting.begin() + slot.first, slot.waiting.end(), is_in_view) - slot.waiting.begin();
  };
  size_t start = in_view_at(watermark);
  const size_t stop = in_view_at(query.time);
  const auto add = [&] {
    for (; start < stop; ++start) Add(stream, state, clock, *slot.waiting[start], WeightAndValue(stream, *slot.waiting[start]));
  };
  if (stop <= start + kFewEvents) return add();
  const std::lock_guard lock(progress_mutex_);
  Progress& known = progress_[{&slot, &stream}];
  if (known.count && known.count <= stop) start = known.count, std::copy(known.state.begin(), known.state.end(), state + stream.start);
  add();
  known = {stop, {state + stream.start, state + stream.start + stream.width}};
}

void Counter::Read(const Event& query, bool sees_nothing, double watermark, const Timeline& timeline, float* seen) const {
  std::vector<double> state(width_);
  const auto found = sees_nothing ? slots_.end() : slots_.find(query.keys[number_]);
  found == slots_.end() ? CopyStored(query.keys[number_], state.data()) : void(state = found->second.state);
  for (const Stream& stream : streams_) {
    double clock = stream.clock;
    if (found != slots_.end()) AddInView(found->second, stream, query, watermark, state.data(), &clock);
    // Whether a key that has long been idle has expired depends on the latest event of any key.
    if (const double latest = state[stream.start], delay = delay_ * stream.is_delayed(); clock - latest <= expiry_ && query.time - latest > expiry_) {
      const auto counts = [&](const auto& each) { return IsInView(each.first, query.time, delay) && WeightAndValue(stream, each.second).first > 0; };
      const auto last = std::find_if(std::make_reverse_iterator(timeline.upper_bound(query.time - delay)), timeline.rend(),
                                     [&](const auto& each) { return each.first <= clock || counts(each); });
      if (last != timeline.rend()) clock = std::max(clock, last->first);
    }
    WithFolder(stream, state.data(), &clock, query, 0, 0, seen, [&](auto& folder) { folder.Read(sees_nothing ? -1 : 0, 0, 1); });
  }
}

void Counter::Settle() {
  progress_.clear();
  if (slots_.size() <= 2 * kept_) return;
  // The stored row of a key that has expired here is older still.
  for (auto each = slots_.begin(); each != slots_.end();) {
    const Slot& slot = each->second;
    const auto is_live = [&](const Stream& stream) { return stream.clock - slot.state[stream.start] <= expiry_; };
    each = slot.first < slot.waiting.size() || std::any_of(streams_.begin(), streams_.end(), is_live) ? std::next(each) : slots_.erase(each);
  }
  kept_ = slots_.size();
}

}  // namespace slotgraph
