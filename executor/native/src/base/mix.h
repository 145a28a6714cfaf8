// A 64-bit hash function for integers.
#pragma once

#include <cstdint>

namespace slotgraph {

// SplitMix64's finaliser. Stored vocabularies depend on it, so it never changes.
inline uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace slotgraph
