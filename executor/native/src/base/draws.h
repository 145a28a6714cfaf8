// Draws the uniform random numbers of graph/randomness.py, for new rows of several tables at once.
#pragma once

#include <cstdint>

#include "base/simd.h"

namespace slotgraph {

inline uint32_t Mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6B;
  x = (x ^ (x >> 13)) * 0xC2B2AE35;
  return x ^ (x >> 16);
}

// Fills each row with numbers of its id's stream, from position `first` on. `keys` has four words for each slice.
inline void DrawRows(const uint32_t* keys, const int32_t* slices, const uint64_t* ids, int64_t count, uint32_t first,
                     int32_t width, float* values) {
  Vectorised([=](auto) {
    for (int64_t row = 0; row < count; ++row) {
      const uint32_t* key = keys + 4 * slices[row];
      const uint32_t low = ids[row], high = ids[row] >> 32;
      const uint32_t start = Mix32(Mix32(low ^ key[0]) + high + key[1]);
      const uint32_t scramble = Mix32(Mix32(high ^ key[2]) + low + key[3]);
      for (int32_t at = 0; at < width; ++at) {
        const uint32_t bits = Mix32((start + (first + at) * 0x9E3779B9) ^ scramble);
        values[row * width + at] = (static_cast<float>(static_cast<int32_t>(bits >> 9)) + 0.5f) * 0x1p-23f;
      }
    }
  });
}

}  // namespace slotgraph
