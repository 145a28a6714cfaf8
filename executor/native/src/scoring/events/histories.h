// Users' histories while a model serves: the stored events, and those since. Reference: data/events/histories.py.
#pragma once

#include <tuple>

#include "scoring/events/event.h"

namespace slotgraph {

class Histories {
 public:
  explicit Histories(Part described)
      : length_(described("length")), delay_(described("delay")), needs_positive_(described("needs_positive")), keeps_seen_(described("keeps_seen")),
        first_item_(described("first_item")), users_(described("users").Array<uint64_t>()), times_(described("times").Array<double>(users_.size)),
        nanoseconds_(described("nanoseconds").Array<double>(users_.size)), items_(described("items").Array<int64_t>(users_.size)) {}

  bool Counts(const Event& event) const {
    return event.user != kMissingKey && event.item_key != kMissingKey && event.item >= first_item_ && (!needs_positive_ || event.label > 0);
  }

  // Adds an event, and drops those of its user that no query from `earliest` on can need. Retrieval needs
  // one event with each item that the user has seen.
  void Add(const Event& event, double earliest) {
    const auto [first, last] = Stored(event.user);
    for (size_t at = last; at > first && times_[at - 1] >= event.time; --at) {
      if (times_[at - 1] == event.time && nanoseconds_[at - 1] == event.nanoseconds && items_[at - 1] == event.item) return;
    }
    std::vector<Item>& own = live_[event.user];
    const Item item{event.time, event.nanoseconds, event.item_key, event.item};
    own.insert(std::upper_bound(own.begin(), own.end(), item), item);
    const size_t old = std::partition_point(own.begin(), own.end(), [&](const Item& each) { return IsInView(std::get<0>(each), earliest, delay_); }) - own.begin();
    const auto needed = own.begin() + (old - std::min(old, length_));
    const auto is_spare = [&](const Item& each) { return !keeps_seen_ || (std::get<3>(each) == event.item && each < item); };
    own.erase(std::remove_if(own.begin(), needed, is_spare), needed);
  }

  using Item = std::tuple<double, double, uint64_t, int64_t>;  // its time; its key, which settles ties; and its id

  // Returns a user's events since the stored ones.
  std::vector<Item> Live(uint64_t user) const {
    const auto found = live_.find(user);
    return found == live_.end() ? std::vector<Item>() : found->second;
  }

  // Appends the items that a query sees, and then those that it gives itself, up to the last `length`. Where the
  // given ones begin with the last of the others, those count once.
  void Append(const Event& query, Span<int64_t> given, std::vector<int64_t>* items) const {
    const size_t start = items->size();
    const std::pair moment(std::isnan(query.time) ? INFINITY : query.time, query.nanoseconds);
    const auto is_in_view = [&](std::pair<double, double> time) { return time < moment && time <= std::pair(moment.first - delay_, moment.second); };
    auto [first, last] = Stored(query.user);
    for (; first < last && is_in_view({times_[first], nanoseconds_[first]}); ++first) items->push_back(items_[first]);
    if (const auto found = live_.find(query.user); found != live_.end()) {
      for (const auto& [time, nanoseconds, key, item] : found->second) {
        if (is_in_view({time, nanoseconds})) items->push_back(item);
      }
    }
    auto overlap = items->end() - std::min(items->size() - start, given.size);
    while (!std::equal(overlap, items->end(), given.begin())) ++overlap;
    items->erase(overlap, items->end());
    items->insert(items->end(), given.begin(), given.end());
    items->erase(items->begin() + start, items->end() - std::min(items->size() - start, length_));
  }

  size_t keys() const { return live_.size(); }

 private:
  std::pair<size_t, size_t> Stored(uint64_t user) const {
    const auto [first, last] = std::equal_range(users_.begin(), users_.end(), user);
    return {first - users_.begin(), last - users_.begin()};
  }

  size_t length_;
  double delay_;
  bool needs_positive_, keeps_seen_;
  int64_t first_item_;
  Span<uint64_t> users_;
  Span<double> times_, nanoseconds_;
  Span<int64_t> items_;
  std::unordered_map<uint64_t, std::vector<Item>> live_;
};

}  // namespace slotgraph
