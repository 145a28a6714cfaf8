// Scratch memory that a thread keeps from one task to the next.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/range.h"

namespace slotgraph {

// Returns scratch memory aligned to a cache line. Each `Use` has its own, valid until the thread next asks for it.
template <typename Use>
float* ThreadScratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  static thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), PartsOf(floats, 16)));
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace slotgraph
