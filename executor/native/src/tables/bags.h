// Turns a batch's ids into table rows or keys, grouped in bags. Reference: executor/tables/bags.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "base/mix.h"

namespace slotgraph {

enum class Pooling { kNone, kSum, kMean, kSqrt };

// One slot of a block of examples.
struct SlotIds {
  const uint64_t* ids;
  const int64_t* offsets;  // null if every row has `per_row` ids
  const float* weights;    // may be null
  int64_t per_row;
  Pooling pooling;
  uint64_t last_id;
  int32_t base;  // the row of id 0 or, in a mapped group, the number of the table slice
  std::optional<uint64_t> padding;
  float shows;          // the shows that each occurrence of an id adds to its count
  const float* clicks;  // one for each row; may be null

  int64_t Start(int64_t row) const { return offsets ? offsets[row] : row * per_row; }
};

struct BadId {
  size_t slot;
  int64_t position;
};

// Parallel arrays of keys and their counts.
struct Keys {
  int32_t* slices;
  uint64_t* ids;
  float* shows;
  float* clicks;

  std::pair<int32_t, uint64_t> At(int64_t key) const { return {slices[key], ids[key]}; }
  Keys From(int64_t key) const { return {slices + key, ids + key, shows + key, clicks + key}; }
};

// A fast path for bags of one id each, where every id's place is known, so a slot is done in one short loop. Returns
// false, to leave the work to FillBags, if the slots are not like that or an id is outside its table.
template <bool kKeys>
bool FillRegularBags(const std::vector<SlotIds>& slots, int64_t start, int64_t stop, int32_t* rows, int32_t* offsets,
                     Keys keys) {
  const int64_t count = stop - start;
  int64_t width = 0, bags = 0;
  for (const SlotIds& slot : slots) {
    if (slot.offsets || slot.padding || (slot.per_row > 1 && slot.pooling != Pooling::kNone)) return false;
    width += slot.per_row;
    bags += count * slot.per_row;
  }
  bool outside = false;
  const int64_t step = 1 + 2048 / width;  // rows whose output stays in the first-level cache
  for (int64_t first = 0; first < count; first += step) {
    int64_t column = 0;
    for (size_t number = 0; number < slots.size(); ++number) {
      const SlotIds slot = slots[number];  // a copy, which the stores below cannot change
      const uint64_t* next = slot.ids + (start + first + step) * slot.per_row;
      for (int64_t at = 0; at < step * slot.per_row; at += 8) __builtin_prefetch(next + at, 0, 2);
      for (int64_t item = 0; item < slot.per_row; ++item, ++column) {
        for (int64_t row = first, end = std::min(first + step, count); row < end; ++row) {
          const uint64_t id = slot.ids[(start + row) * slot.per_row + item];
          const int64_t at = row * width + column;
          outside |= id > slot.last_id;
          if constexpr (kKeys) {
            keys.slices[at] = slot.base;
            keys.ids[at] = id;
            keys.shows[at] = slot.shows;
            keys.clicks[at] = slot.clicks ? slot.clicks[start + row] : 0;
          } else {
            rows[at] = slot.base + static_cast<int32_t>(id);
          }
        }
      }
    }
  }
  for (int32_t bag = 0; bag <= bags; ++bag) offsets[bag] = bag;
  return !outside;
}

// Writes the bags of rows [start, stop), row by row: table rows, or else keys. `weights` may be null.
template <bool kKeys>
std::optional<BadId> FillBags(const std::vector<SlotIds>& slots, int64_t start, int64_t stop, int32_t* rows,
                                     int32_t* offsets, float* weights, Keys keys) {
  if (!weights && FillRegularBags<kKeys>(slots, start, stop, rows, offsets, keys)) return std::nullopt;
  int32_t count = 0;
  *offsets++ = 0;
  for (int64_t row = start; row < stop; ++row) {
    for (const SlotIds& slot : slots) {
      const int64_t begin = slot.Start(row), end = slot.Start(row + 1);
      float scale = 1;
      if (slot.pooling == Pooling::kMean) scale /= static_cast<float>(end - begin);
      if (slot.pooling == Pooling::kSqrt) scale /= std::sqrt(static_cast<float>(end - begin));
      for (int64_t at = begin; at < end; ++at) {
        const uint64_t id = slot.ids[at];
        if (id > slot.last_id) return BadId{static_cast<size_t>(&slot - slots.data()), at};
        if constexpr (kKeys) {
          keys.slices[count] = slot.base;
          keys.ids[count] = id;
          keys.shows[count] = slot.shows;
          keys.clicks[count] = slot.clicks ? slot.clicks[row] : 0;
        } else {
          rows[count] = slot.base + static_cast<int32_t>(id);
        }
        if (weights) weights[count] = slot.weights ? scale * slot.weights[at] : scale;
        count += id != slot.padding;
        if (slot.pooling == Pooling::kNone) *offsets++ = count;
      }
      if (slot.pooling != Pooling::kNone) *offsets++ = count;
    }
  }
  return std::nullopt;
}

inline uint64_t KeyHash(int32_t slice, uint64_t id) { return Mix(id + slice * uint64_t{0x9E3779B97F4A7C15}); }

// Numbers keys in the order of their first appearance, and adds up their counts.
class KeyNumbering {
 public:
  KeyNumbering(int64_t most_keys, Keys distinct) : distinct_(distinct) {
    int bits = 4;
    while ((int64_t{1} << bits) < 3 * most_keys) ++bits;
    static thread_local std::vector<int32_t> storage;
    storage.assign(size_t{1} << bits, -1);
    cells_ = storage.data();
    mask_ = storage.size() - 1;
  }

  // Writes each key's number to `positions`. It works in short passes, so that the processor overlaps many keys.
  void Add(Keys keys, int64_t count, int32_t* positions) {
    const Keys distinct = distinct_;
    const uint32_t mask = mask_;
    for (int64_t at = 0; at < count; ++at) positions[at] = KeyHash(keys.slices[at], keys.ids[at]) & mask;
    int32_t size = size_;
    for (int64_t at = 0; at < count; ++at) {
      __builtin_prefetch(cells_ + positions[std::min(at + 24, count - 1)]);
      const auto [slice, id] = keys.At(at);
      // The key is written as if it were new, so that only a collision branches.
      distinct.slices[size] = slice;
      distinct.ids[size] = id;
      uint32_t index = positions[at];
      int32_t position;
      for (;; index = (index + 1) & mask) {
        position = std::min<uint32_t>(cells_[index], size);
        if (((distinct.ids[position] ^ id) | (distinct.slices[position] ^ slice)) == 0) break;
      }
      positions[at] = cells_[index] = position;
      size += position == size;
    }
    std::fill(distinct.shows + size_, distinct.shows + size, 0.0f);
    std::fill(distinct.clicks + size_, distinct.clicks + size, 0.0f);
    for (int64_t at = 0; at < count; ++at) {
      distinct.shows[positions[at]] += keys.shows[at];
      distinct.clicks[positions[at]] += keys.clicks[at];
    }
    size_ = size;
  }

  int32_t size() const { return size_; }

 private:
  Keys distinct_;
  int32_t* cells_;  // a position, or -1
  uint32_t mask_;
  int32_t size_ = 0;
};

}  // namespace slotgraph
