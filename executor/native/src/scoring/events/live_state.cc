// Takes events in any order and any number of times, and folds each in once, when its time has come.
#include "scoring/events/live_state.h"

namespace slotgraph {
namespace {

constexpr double kClockSkew = 300;  // seconds by which machines' clocks may differ
constexpr size_t kMostWaiting = 1 << 23, kMostKeys = 1 << 24, kRemembered = 1 << 18, kMostEarly = 1 << 16;
constexpr size_t kEventsAtOnce = 32;  // between which requests get their turn

// An outcome may replace none, or a 0. So an impression that is sent again never takes back its click.
bool Improve(double* known, double news) {
  return !std::isnan(news) && (std::isnan(*known) || (*known == 0 && news != 0)) && (*known = news, true);
}

bool Merge(Event& known, const Event& news) {
  bool changed = Improve(&known.label, news.label);
  if (changed) known.weight = 1;
  for (size_t at = 0; at < known.averaged.size(); ++at) changed |= Improve(&known.averaged[at], news.averaged[at]);
  return changed;
}

Event Negative(Event event) { return event.label = 0, event; }

}  // namespace

LiveState::LiveState(Part described, const RowEncoder& scoring, const RowEncoder& observing)
    : stored_watermark(described("watermark")), counters_feed(described("feed").As<std::string>()), queries_(described("fields"), scoring),
      events_(described("fields"), observing), width_(described("width").Below(INT32_MAX)),
      history_field_(scoring.Find(described("history").As<std::string>())), delay_(described("delay")), clock_lead_(described("clock_lead")),
      has_binary_label_(described("has_binary_label")), watermark_(stored_watermark) {
  for (const Part each : described("counters").Items()) counters_.emplace_back(each, described, counters_.size(), events_.sizes());
  Expect(counters_.size() == events_.sizes()[0] && delay_ >= 0 && !std::isnan(watermark_), "the counters are malformed");
  if (!described("histories").is_null()) histories_.emplace(described("histories"));
  LoadWaiting(described("waiting"));
}

void LiveState::LoadWaiting(Part described) {
  const Span<double> times = described("times").Array<double>();
  const auto [keys, compared, averaged] = events_.sizes();
  const auto column = [&](auto matrix, size_t row, auto* values) {
    for (size_t at = row; at < matrix.size; at += times.size) values->push_back(matrix[at]);
  };
  for (size_t row = 0; row < times.size; ++row) {
    Expect(times[row] <= watermark_ && !IsInView(times[row], watermark_, delay_), "a stored event is not waiting");
    Event& event = timeline_.emplace_hint(timeline_.end(), times[row], Event{times[row]})->second;
    event.label = described("labels").Array<double>(times.size)[row], event.weight = described("weights").Array<double>(times.size)[row];
    column(described("keys").Array<uint64_t>(keys * times.size), row, &event.keys);
    column(described("compared").Array<double>(compared * times.size), row, &event.compared);
    column(described("averaged").Array<double>(averaged * times.size), row, &event.averaged);
    for (Counter& counter : counters_) counter.Hold(event);
    if (event.time == watermark_) at_watermark_.insert(event.keys);
  }
  waiting_ = times.size;
}

std::shared_lock<std::shared_mutex> LiveState::ReadLock() const {
  const std::lock_guard passing(turnstile_);
  return std::shared_lock(mutex_);
}

// An earlier query would see its own label, or the stored state's future.
double LiveState::Earliest() const { return std::max(stored_watermark, watermark_ - std::max(delay_, kClockSkew)); }

void LiveState::Complete(std::vector<Column>* columns, int64_t rows) const {
  const auto lock = ReadLock();
  const Tensor seen(Type::kFloat, {rows, width_});
  std::fill_n(seen.floats(), seen.size(), 0.0f);
  const bool has_history = histories_ && history_field_ >= 0;
  const Column given = has_history ? (*columns)[history_field_] : Column{};
  Expect(!has_history || (given.is_ragged() && given.values.is_contiguous()), "a history is no list");
  const int64_t users = !has_history ? 0 : given.examples() == 1 && queries_.SharesHistory(*columns) ? 1 : rows;
  std::vector<int64_t> items, offsets{0};
  Event query;
  for (int64_t row = 0; row < (counters_.empty() ? users : rows); ++row) {
    queries_.Read(*columns, row, &query);
    Expect(counters_.empty() || !std::isnan(query.time), "a row has no time");
    for (const Counter& counter : counters_) counter.Read(query, query.time < Earliest(), watermark_, timeline_, seen.floats() + row * width_);
    if (row >= users) continue;
    const int64_t own = given.examples() == 1 ? 0 : row;
    histories_->Append(query, {given.values.integers() + given.Start(own), static_cast<size_t>(given.Start(own + 1) - given.Start(own))}, &items);
    offsets.push_back(items.size());
  }
  if (has_history) {
    const auto count = static_cast<int64_t>(items.size());
    (*columns)[history_field_] = {Tensor(given.values.type, {count, 1}, items.data()).Copied(), Tensor(Type::kSigned, {users + 1}, offsets.data()).Copied()};
  }
  if (!counters_.empty()) columns->push_back({seen, {}});
}

std::vector<Event> LiveState::Read(const std::vector<Column>& columns, int64_t rows, double now) const {
  std::vector<Event> events(rows);
  double latest = -INFINITY;
  for (int64_t row = 0; row < rows; ++row) {
    Event& event = events[row];
    events_.Read(columns, row, &event);
    if (std::isnan(event.time) && event.id == kMissingKey) throw Failure(Failure::kBadRows, "an event needs its time, or the id of the event whose label it gives", row);
    // One mistyped year would make every other event too old.
    if (const double limit = now + clock_lead_ + kClockSkew; stored_watermark <= limit && event.time > limit) {
      throw Failure(Failure::kBadRows, "the event's time is in the future", row);
    }
    latest = std::fmax(latest, event.time);
  }
  const auto lock = ReadLock();
  size_t keys = histories_ ? histories_->keys() : 0, room = kMostWaiting - std::min(waiting_, kMostWaiting);
  for (const Counter& counter : counters_) keys += counter.keys();
  for (auto due = timeline_.upper_bound(watermark_ - delay_); room < events.size() && due != timeline_.end() && IsInView(due->first, latest, delay_); ++due) ++room;
  if (room < events.size()) throw Failure(Failure::kTooLarge, "8,388,608 events are waiting for the label delay already");
  if (keys > kMostKeys) throw Failure(Failure::kTooLarge, "the events since this model was trained have over 16,777,216 keys; serve a newer model");
  return events;
}

Observed LiveState::Add(std::vector<Event> events, bool* is_counted) {
  Observed observed;
  for (size_t first = 0; first < events.size(); first += kEventsAtOnce) {
    std::unique_lock passing(turnstile_);
    const std::lock_guard lock(mutex_);
    passing.unlock();
    for (size_t at = first; at < std::min(first + kEventsAtOnce, events.size()); ++at) {
      const int64_t before = observed.counted;
      Add(std::move(events[at]), &observed), Forget();
      if (is_counted) is_counted[at] = observed.counted > before;
    }
    for (Counter& counter : counters_) counter.Settle();
  }
  return observed;
}

void LiveState::Add(Event event, Observed* observed) {
  const bool has_id = event.id != kMissingKey;
  if (event.weight > 0 && has_binary_label_ && !std::exchange(has_labels_, true)) AssumeNegatives();
  if (const auto known = by_id_.find(event.id); known != by_id_.end()) return ++observed->repeated, Update(*known->second, event);
  if (std::isnan(event.time)) {
    const auto [place, is_new] = early_.emplace(event.id, event);
    is_new ? early_order_.push_back(event.id) : void(Merge(place->second, event));
    if (early_order_.size() > kMostEarly) early_.erase(early_order_.front()), early_order_.pop_front();
    return void(++observed->repeated);
  }
  const bool is_stored = event.time < stored_watermark || (event.time == stored_watermark && at_watermark_.count(event.keys));
  if (is_stored || (has_id && event.time <= forgotten_until_)) return void(++observed->too_old);
  if (const auto early = early_.find(event.id); early != early_.end()) Merge(event, early->second), early_.erase(early);
  if (has_id && has_labels_) Merge(event, Negative(event));
  ++observed->counted;
  if (event.time > watermark_) Advance(event.time);
  Event& own = timeline_.emplace(event.time, std::move(event))->second;
  if (has_id) by_id_[own.id] = &own;
  if (histories_ && histories_->Counts(own)) histories_->Add(own, Earliest());
  ++waiting_;
  if (IsInView(own.time, watermark_, 0)) Fold(own, false);
  if (IsInView(own.time, watermark_, delay_)) return Fold(own, true);
  for (Counter& counter : counters_) counter.Hold(own);
}

// An impression that no click follows is a negative. But until a first label comes, there may be no clicks to come.
void LiveState::AssumeNegatives() {
  for (const auto& [id, event] : by_id_) Update(*event, Negative(*event));
}

void LiveState::Update(Event& known, const Event& news) {
  const Event before = known;
  if (!Merge(known, news)) return;
  if (histories_ && histories_->Counts(known) && !histories_->Counts(before)) histories_->Add(known, Earliest());
  if (!IsInView(known.time, watermark_, delay_)) return;
  for (Counter& counter : counters_) counter.Correct(before, known);
}

void LiveState::Advance(double watermark) {
  for (const bool is_delayed : {false, true}) {
    const double delay = delay_ * is_delayed;
    for (auto each = delay && watermark_ - delay < watermark_ ? timeline_.upper_bound(watermark_ - delay) : timeline_.lower_bound(watermark_);
         each != timeline_.end() && IsInView(each->first, watermark, delay); ++each) {
      Fold(each->second, is_delayed);
    }
  }
  watermark_ = watermark;
}

void LiveState::Fold(Event& event, bool is_delayed) {
  waiting_ -= is_delayed;
  for (Counter& counter : counters_) counter.Fold(event, is_delayed);
}

void LiveState::Forget() {
  for (; timeline_.size() > waiting_ + kRemembered; timeline_.erase(timeline_.begin())) {
    const Event& oldest = timeline_.begin()->second;
    if (by_id_.erase(oldest.id)) forgotten_until_ = oldest.time;
  }
}

}  // namespace slotgraph
