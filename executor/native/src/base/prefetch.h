// Prefetches memory into the cache ahead of its use.
#pragma once

#include <cstdint>

#include "base/simd.h"

namespace slotgraph {

enum Cache { kSecondLevel = 2, kFirstLevel = 3 };  // as the builtin numbers them

// Prefetches one cache line. Use it in place of the builtin in any function that does nothing else, since GCC would
// otherwise drop that function's calls as having no effect.
template <Cache kInto = kSecondLevel>
inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address, 0, kInto);
  asm volatile("");
}

// Prefetches `count` floats. The number of lines doesn't depend on the address, so the loop is never mispredicted.
template <Cache kInto = kSecondLevel>
inline void Prefetch(const float* first, int64_t count) {
  for (int64_t at = 0; at < count - 1; at += 16) PrefetchLine<kInto>(first + at);
  PrefetchLine<kInto>(first + count - 1);
}

// Prefetches the same columns of a table's rows, far enough ahead to keep the memory busy.
class RowPrefetcher {
 public:
  explicit RowPrefetcher(int64_t floats) : floats_(floats) {}

  int64_t distance() const { return (4 + 2048 / (floats_ + 16)) * (is_near_ ? 2 : 1); }

  void operator()(const float* first) const { is_near_ ? Prefetch<kFirstLevel>(first, floats_) : Prefetch(first, floats_); }

 private:
  const int64_t floats_;
  const bool is_near_ = has_quick_loads;  // whether to prefetch into the first-level cache
};

}  // namespace slotgraph
