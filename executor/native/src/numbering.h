// Numbering values in the order of their first appearance.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "mix.h"

namespace slotgraph {

// Writes each value's number and the distinct values, for which there must be room for `count`, which is
// under 2**31. Returns how many they are.
//
// Whether a value is new can't be predicted, so nothing here branches on it. All values write their place into a hash
// table, from the last to the first, and then read who won. Those that lost to another value try again with another hash.
template <typename Value, typename Number>
size_t NumberInOrder(const Value* values, uint32_t count, Value* distinct, Number* numbers) {
  int bits = 2;
  while (bits < 32 && (size_t{1} << bits) < size_t{3} * count) ++bits;
  static thread_local std::vector<uint32_t> storage;
  storage.resize(std::max(storage.size(), (size_t{1} << bits) + size_t{2} * count));
  uint32_t *const cells = storage.data(), *const losers = cells + count, *const winners = losers + count;
  uint64_t multiplier = 0x9E3779B97F4A7C15;
  // Gives each of some values the place where it first appears, and returns how many have yet to find it.
  const auto compete = [&](uint32_t rivals, auto place_of) {
    for (uint32_t rival = 0; rival < rivals; ++rival) {
      const uint64_t value = values[place_of(rival)];
      cells[rival] = (value ^ value >> 32) * multiplier >> (64 - bits);
    }
    for (uint32_t rival = rivals; rival-- > 0;) winners[cells[rival]] = place_of(rival);
    uint32_t lost = 0;
    for (uint32_t rival = 0; rival < rivals; ++rival) {
      const uint32_t at = place_of(rival), first = winners[cells[rival]];
      numbers[at] = first;
      losers[lost] = at;
      lost += values[first] != values[at];
    }
    multiplier = Mix(multiplier) | 1;
    return lost;
  };
  uint32_t left = compete(count, [](uint32_t rival) { return rival; });
  while (left) left = compete(left, [=](uint32_t rival) { return losers[rival]; });
  uint32_t size = 0;
  for (uint32_t at = 0; at < count; ++at) {
    distinct[size] = values[at];
    cells[at] = size;
    size += static_cast<uint32_t>(numbers[at]) == at;
  }
  for (uint32_t at = 0; at < count; ++at) numbers[at] = cells[numbers[at]];
  return size;
}

}  // namespace slotgraph
