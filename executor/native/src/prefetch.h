// Asking for memory ahead of its use.
#pragma once

#include <cstdint>

#include "simd.h"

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

// Asks for the same columns of a table's rows, far enough ahead to keep the memory busy.
class RowPrefetcher {
 public:
  explicit RowPrefetcher(int64_t floats) : floats_(floats) {}

  int64_t distance() const { return (4 + 2048 / (floats_ + 16)) * (is_near_ ? 2 : 1); }

  void operator()(const float* first) const {
    if (!is_near_) return Prefetch(first, floats_);
    for (int64_t at = 0; at < floats_ - 1; at += 16) __builtin_prefetch(first + at);
    __builtin_prefetch(first + floats_ - 1);
    asm volatile("");  // as in PrefetchLine
  }

 private:
  const int64_t floats_;
  const bool is_near_ = has_quick_loads;  // into the first-level cache
};

}  // namespace slotgraph
