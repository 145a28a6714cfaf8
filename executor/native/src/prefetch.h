// Asking for memory ahead of its use.
#pragma once

#include <cstdint>

namespace slotgraph {

// Into the second-level cache. Use it in place of the builtin in any function that does nothing else, whose
// calls GCC would otherwise drop as having no effect.
inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

// The number of lines doesn't depend on the address, so the loop is never mispredicted.
inline void Prefetch(const float* first, int64_t count) {
  for (int64_t at = 0; at < count - 1; at += 16) PrefetchLine(first + at);
  PrefetchLine(first + count - 1);
}

// How many rows ahead to prefetch, to keep a few dozen cache lines on their way.
inline int64_t PrefetchDistance(int64_t row_floats) { return 4 + 2048 / (row_floats + 16); }

}  // namespace slotgraph
