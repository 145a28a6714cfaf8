// An event as counters and histories keep it, and where its parts are among a request's encoded columns.
#pragma once

#include <cmath>

#include "scoring/requests/encoder.h"

namespace slotgraph {

struct Event {
  double time = NAN, nanoseconds = 0;
  double label = NAN, weight = 0;  // the weight is 0 until there is a label
  uint64_t id = kMissingKey, user = kMissingKey, item_key = kMissingKey;
  int64_t item = 0;
  std::vector<uint64_t> keys;    // one for each counter
  std::vector<double> compared;  // the values that `same` compares
  std::vector<double> averaged;  // NaN where there is none
};

// Returns whether something that happened at `time` is in view at `moment`, as fold.py's `old_enough` does.
inline bool IsInView(double time, double moment, double delay) { return time < moment && time <= moment - delay; }

class EventReader {
 public:
  // `described` names the fields. One that the encoder lacks is a missing value.
  EventReader(Part described, const RowEncoder& encoder) {
    const auto find = [&](Part name) { return name.is_null() ? -1 : encoder.Find(name.As<std::string>()); };
    time_ = find(described("time")), nanoseconds_ = find(described("nanoseconds")), label_ = find(described("label")), id_ = find(described("id"));
    user_ = find(described("user")), item_ = find(described("item")), item_key_ = find(described("item_key"));
    for (const Part name : described("compared").Items()) compared_.push_back(find(name));
    for (const Part each : described("averaged").Items()) averaged_.emplace_back(find(each("presence")), find(each("value")));
    for (const Part counter : described("keys").Items()) {
      keys_.emplace_back();
      for (const Part name : counter.Items()) keys_.back().push_back(find(name));
    }
  }

  // Returns whether every row of the request has the same user and time.
  bool SharesHistory(const std::vector<Column>& columns) const {
    const auto is_shared = [&](int64_t field) { return field < 0 || columns[field].examples() == 1; };
    return is_shared(user_) && is_shared(time_) && is_shared(nanoseconds_);
  }

  void Read(const std::vector<Column>& columns, int64_t row, Event* event) const {
    const auto place = [&](int64_t field) {
      const Tensor& values = columns[field].values;
      Expect(!columns[field].is_ragged() && values.size() == values.rows() && (values.rows() == 1 || row < values.rows()), "an event's field has the wrong shape");
      return values.rows() == 1 ? 0 : row * values.strides[0];
    };
    const auto key = [&](int64_t field) -> uint64_t { return field < 0 ? kMissingKey : columns[field].values.integers()[place(field)]; };
    const auto number = [&](int64_t field) -> double { return field < 0 ? NAN : columns[field].values.floats()[place(field)]; };
    event->time = time_ < 0 ? NAN : NumberOf(key(time_));
    event->nanoseconds = nanoseconds_ < 0 || std::isnan(NumberOf(key(nanoseconds_))) ? 0 : NumberOf(key(nanoseconds_));
    event->label = number(label_), event->weight = !std::isnan(event->label);
    event->id = key(id_), event->user = key(user_), event->item = key(item_), event->item_key = key(item_key_);
    event->keys.assign(keys_.size(), 0), event->compared.clear(), event->averaged.clear();
    for (size_t counter = 0; counter < keys_.size(); ++counter) {
      for (const int64_t field : keys_[counter]) event->keys[counter] = event->keys[counter] * 0x9E3779B97F4A7C15 + Mix(key(field));
    }
    for (const int64_t field : compared_) event->compared.push_back(Mix(key(field)) >> 11);
    for (const auto& [presence, value] : averaged_) event->averaged.push_back(presence >= 0 && key(presence) ? number(value) : NAN);
  }

  std::array<size_t, 3> sizes() const { return {keys_.size(), compared_.size(), averaged_.size()}; }

 private:
  int64_t time_, nanoseconds_, label_, id_, user_, item_, item_key_;
  std::vector<int64_t> compared_;
  std::vector<std::pair<int64_t, int64_t>> averaged_;
  std::vector<std::vector<int64_t>> keys_;
};

}  // namespace slotgraph
