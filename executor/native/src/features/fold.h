// Folds events into a state for each key, and reads that state as of each query. Reference: data/events/fold.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace slotgraph {

// Each event's or query's row of the state or, with `offsets`, any number of rows. A row of -1 is an unknown key.
struct KeyRows {
  const int64_t *rows, *offsets;
  size_t size;

  size_t First(size_t at) const { return offsets ? offsets[at] : at; }
};

// Adds the events in order. A query is read when the first `visible[query]` events have been added.
template <typename Folder>
void Fold(Folder& folder, KeyRows events, KeyRows queries, const int64_t* visible) {
  constexpr size_t kAhead = 16;
  const size_t items = queries.First(queries.size);
  for (size_t query = 0, added = 0; query <= queries.size; ++query) {
    for (const size_t stop = query < queries.size ? visible[query] : events.size; added < stop; ++added) {
      for (size_t item = events.First(added); item < events.First(added + 1); ++item) folder.Add(events.rows[item], added);
    }
    if (query == queries.size) break;
    const size_t start = queries.First(query), stop = queries.First(query + 1);
    for (size_t item = start; item < stop; ++item) {
      if (item + kAhead < items) __builtin_prefetch(folder.state + queries.rows[item + kAhead] * folder.width);
      folder.Read(queries.rows[item], query, stop - start);
    }
  }
}

// A weight and a weighted sum of values that never decay. A query with several keys gets their average.
struct PlainSums {
  static constexpr int64_t width = 2;
  double* state;
  const double *values, *weights;
  double prior;
  float* seen;  // a mean and a share for each query, which start at 0

  void Add(int64_t row, size_t event) {
    state[2 * row] += weights[event];
    state[2 * row + 1] += weights[event] * values[event];
  }

  void Read(int64_t row, size_t query, size_t keys) {
    double share = 1 / (state[2 * row] + prior);
    if (keys > 1) share /= keys;
    seen[2 * query] += state[2 * row + 1] * share;
    seen[2 * query + 1] += share;
  }
};

// What the folds over timed events share. A row of the state starts with the time of its latest event.
struct Timed {
  double* state;
  int64_t width;
  const double *event_times, *weights, *query_times;
  double clock, expiry;  // a key is forgotten once it has been idle for `expiry`, by the latest event of any key
  double delay, unit;    // an age is counted from `delay`, in this unit
  float* seen;
  size_t stride;

  // Returns the row that an event goes into, or null if it goes nowhere.
  double* Target(int64_t row, size_t event) {
    if (!(weights[event] > 0)) return nullptr;
    clock = std::max(clock, event_times[event]);
    if (row < 0 || clock - event_times[event] > expiry) return nullptr;
    double* own = state + row * width;
    if (!IsLive(own)) std::fill_n(own + 1, width - 1, 0.0), own[0] = -INFINITY;
    return own;
  }

  bool IsLive(const double* own) const { return clock - own[0] <= expiry; }  // false for the NaN of two infinities

  const double* Source(int64_t row) const { return row >= 0 && IsLive(state + row * width) ? state + row * width : nullptr; }

  float Recency(const double* own, size_t query) const {
    return own ? 1 / std::sqrt(static_cast<float>(1 + std::max(query_times[query] - own[0] - delay, 0.0) / unit)) : 0;
  }
};

// Returns 2 to the power of -x, for x >= 0, within a share of 1e-11 and exactly 1 for 0. It has no branches, and
// unlike the C library's gives the same bits on every machine.
inline double Halved(double x) {
  constexpr double kRounder = 0x1.8p52;
  x = std::min(x, 1000.0);
  const double shifted = kRounder + 1023 - x, y = (kRounder + 1023 - shifted - x) * M_LN2, y2 = y * y, y4 = y2 * y2;
  const double low = (1 + y) + y2 * (1. / 2 + y * (1. / 6)), middle = (1. / 24 + y * (1. / 120)) + y2 * (1. / 720 + y * (1. / 5040));
  uint64_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits <<= 52;
  double power;
  std::memcpy(&power, &bits, sizeof bits);
  return power * (low + y4 * (middle + y4 * (1. / 40320 + y * (1. / 362880))));
}

// A weight and a weighted sum of values for each half-life, as of the row's time.
struct DecayedSums : Timed {
  const double *values, *rates;  // a rate is one over a half-life
  size_t half_lives;
  double prior;
  int64_t means, shares, recency;  // the columns of `seen` where these go, or -1

  void Add(int64_t row, size_t event) {
    double* own = Target(row, event);
    if (!own) return;
    const double gap = own[0] == -INFINITY ? 0 : event_times[event] - own[0];
    const double weight = weights[event], value = values[event];
    for (size_t at = 0; at < half_lives; ++at) {
      const double decay = gap ? Halved(std::abs(gap) * rates[at]) : 1;
      const double kept = gap > 0 ? decay : 1, added = weight * (gap > 0 ? 1 : decay);  // a late event decays itself
      own[1 + 2 * at] = own[1 + 2 * at] * kept + added;
      own[2 + 2 * at] = own[2 + 2 * at] * kept + added * value;
    }
    own[0] = std::max(own[0], event_times[event]);
  }

  void Read(int64_t row, size_t query, size_t) {
    const double* own = Source(row);
    const double age = own ? std::max(query_times[query] - delay - own[0], 0.0) : 0;
    float* out = seen + query * stride;
    __builtin_prefetch(out + 8 * stride + std::max(means, shares), 1);
    for (size_t at = 0; at < half_lives; ++at) {
      const double decay = own ? Halved(age * rates[at]) : 0;
      const double share = 1 / (prior + (own ? own[1 + 2 * at] * decay : 0));
      if (means >= 0) out[means + at] = own ? own[2 + 2 * at] * decay * share : 0;
      if (shares >= 0) out[shares + at] = share * prior;
    }
    if (recency >= 0) out[recency] = Recency(own, query);
  }
};

// The values of the latest event. Among simultaneous events, the largest values win, so their order doesn't matter.
struct LatestValues : Timed {
  const double *values, *query_values;  // `width - 1` for each
  int64_t same, recency;

  void Add(int64_t row, size_t event) {
    double* own = Target(row, event);
    const double *given = values + event * (width - 1), time = event_times[event];
    if (own && (time > own[0] || (time == own[0] && std::lexicographical_compare(own + 1, own + width, given, given + (width - 1))))) {
      own[0] = time, std::copy_n(given, width - 1, own + 1);
    }
  }

  void Read(int64_t row, size_t query, size_t) {
    const double* own = Source(row);
    float* out = seen + query * stride;
    for (int64_t at = 0; at < width - 1; ++at) out[same + at] = own && own[1 + at] == query_values[query * (width - 1) + at];
    if (recency >= 0) out[recency] = Recency(own, query);
  }
};

}  // namespace slotgraph
