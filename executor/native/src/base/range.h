// Ranges of rows, columns or bags, and ways to split them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace slotgraph {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

constexpr int64_t PartsOf(int64_t size, int64_t most) { return (size + most - 1) / most; }

// Splits [0, size) into `count` even parts at multiples of `unit`, and returns part `number`.
inline Range EvenPart(int64_t size, int64_t unit, int64_t number, int64_t count) {
  const int64_t units = PartsOf(size, unit);
  return {units * number / count * unit, std::min(units * (number + 1) / count * unit, size)};
}

// Returns the position of sample `number` in [0, size). Golden-ratio steps spread evenly, and align with no stride.
constexpr int64_t SamplePlace(uint32_t number, uint64_t size) { return uint32_t{number * 2654435769u} * size >> 32; }

}  // namespace slotgraph
