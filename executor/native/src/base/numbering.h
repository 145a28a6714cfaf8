// Deduplicates values, and numbers them in the order of their first appearance.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "base/mix.h"

namespace slotgraph {

// Writes each value's number and the distinct values, and returns how many are distinct. `distinct` must have room for
// `count` values, and `count` must be under 2**31.
//
// Whether a value is new can't be predicted, so nothing here branches on it. All values write their place into a hash
// table, from the last to the first, and then read who won. Those that lost to a different value try again with another
// hash.
template <typename Value, typename Number>
size_t NumberInOrder(const Value* values, uint32_t count, Value* distinct, Number* numbers) {
  const auto bits_for = [](uint32_t rivals) { return std::min(64 - __builtin_clzll(uint64_t{3} * rivals | 1), 32); };
  static thread_local std::vector<uint32_t> storage;
  storage.resize(std::max(storage.size(), (size_t{1} << bits_for(count)) + count));
  uint32_t *const losers = storage.data(), *const winners = losers + count;
  // Finds where each of some values first appears, and returns how many collided and must try again.
  const auto compete = [=](uint32_t rivals, uint64_t multiplier, auto place_of) {
    const int shift = 64 - bits_for(rivals);
    const auto cell_of = [=](std::make_unsigned_t<Value> value) { return (value ^ uint64_t{value} >> 32) * multiplier >> shift; };
    for (uint32_t rival = rivals; rival-- > 0;) winners[cell_of(values[place_of(rival)])] = place_of(rival);
    uint32_t lost = 0;
    for (uint32_t rival = 0; rival < rivals; ++rival) {
      const uint32_t at = place_of(rival);
      const Value value = values[at];
      const uint32_t first = winners[cell_of(value)];
      numbers[at] = first;
      if (__builtin_expect(values[first] != value, 0)) losers[lost++] = at;
    }
    return lost;
  };
  uint64_t multiplier = 0x9E3779B97F4A7C15;
  uint32_t left = compete(count, multiplier, [](uint32_t rival) { return rival; });
  while (left) left = compete(left, multiplier = Mix(multiplier) | 1, [=](uint32_t rival) { return losers[rival]; });
  uint32_t size = 0;
  for (uint32_t at = 0; at < count; ++at) {
    const uint32_t first = numbers[at];
    distinct[size] = values[at];
    numbers[at] = size;  // as if it were new
    numbers[at] = numbers[first];
    size += first == at;
  }
  return size;
}

}  // namespace slotgraph
