// Bags of rows, and the vector that goes with each bag, as the table kernels see them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/range.h"
#include "base/simd.h"
#include "kernels/kernels.h"

namespace slotgraph {

// Bag b holds the ids from offsets[b] to offsets[b + 1].
struct Bags {
  const int32_t* rows;
  const int32_t* offsets;
  const float* weights;

  float Weight(int64_t id) const { return weights ? weights[id] : 1.0f; }
};

// Returns whether each of these bags is just one id without a weight, as in most slots of a click log.
inline bool AreSingle(Bags bags, Range which) {
  if (bags.weights) return false;
  int32_t others = 0;
  for (int64_t bag = which.begin; bag < which.end; ++bag) others |= (bags.offsets[bag + 1] - bags.offsets[bag]) ^ 1;
  return !others;
}

// Some columns of a table's rows, and the vector for each bag that goes with them.
template <typename Float>
struct Part {
  int64_t column, width;
  Float* vectors;
};

template <int N>
using Count = std::integral_constant<int, N>;

// Calls body(lanes, vectors, column) for each run of a few vectors along a part. The run's length is a compile-time
// constant, so a loop over ids inside the body doesn't branch on it.
template <typename Widest, typename Body>
void ForRuns(Widest widest, int64_t width, Body body) {
  int64_t column = 0;
  for (; column + 8 * widest.kCount <= width; column += 8 * widest.kCount) body(widest, Count<8>{}, column);
  for (; column + 2 * widest.kCount <= width; column += 2 * widest.kCount) body(widest, Count<2>{}, column);
  ForVectors(widest, column, width, [&](auto lanes, int64_t at) { body(lanes, Count<1>{}, at); });
}

}  // namespace slotgraph
