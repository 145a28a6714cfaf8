// Ranges of rows, columns or bags, and cutting them up.
#pragma once

#include <algorithm>
#include <cstdint>

namespace slotgraph {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

constexpr int64_t PartsOf(int64_t size, int64_t most) { return (size + most - 1) / most; }

// Part `number` of `count` even ones of [0, size), cut at multiples of `unit`.
inline Range EvenPart(int64_t size, int64_t unit, int64_t number, int64_t count) {
  const int64_t units = PartsOf(size, unit);
  return {units * number / count * unit, std::min(units * (number + 1) / count * unit, size)};
}

// Where sample `number` lies in [0, size). Steps of the golden ratio spread evenly, and fall in with no stride.
constexpr int64_t SamplePlace(uint32_t number, uint64_t size) { return uint32_t{number * 2654435769u} * size >> 32; }

}  // namespace slotgraph
