// Small matrix products for as many examples at once as a vector has lanes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/range.h"
#include "base/scratch.h"
#include "base/simd.h"

namespace slotgraph {

// A matrix product of SIMD vectors. An operand is indexed by depth and then by row or column, of which there are at
// least four. Its vectors often lie in few of the cache's sets, so they are copied next to each other first.
template <typename Wide>
class LaneProduct {
 public:
  using Vector = typename Wide::Vector;

  LaneProduct(int64_t depth, int64_t rows, int64_t columns) : depth_(depth), rows_(rows), columns_(columns) {}

  // Multiplies in tiles whose sums fill most of the vector registers. Of two shapes, it takes the less wasteful.
  template <typename Operand>
  void Multiply(Operand left, Operand right, Vector* result) const {
    if constexpr (Wide::kCount == 16) MultiplyTiles<4, 4>(left, right, result);
    else if (PartsOf(rows_, 4) * PartsOf(columns_, 3) <= PartsOf(rows_, 3) * PartsOf(columns_, 4)) MultiplyTiles<4, 3>(left, right, result);
    else MultiplyTiles<3, 4>(left, right, result);
  }

 private:
  // Copies kCount rows or columns of an operand into a contiguous panel. Returns the end of what it wrote.
  template <int kCount, typename Operand>
  Vector* PackPanel(Operand from, int64_t first, int64_t size, Vector* to) const {
    for (const int64_t end = first + depth_ * size; first < end; first += size) {
#pragma GCC unroll 4
      for (int at = 0; at < kCount; ++at) *to++ = from[first + at];
    }
    return to;
  }

  // Multiplies tile by tile. If the size isn't a multiple of the tile's, the last tile overlaps the one before it.
  template <int kRows, int kColumns, typename Operand>
  void MultiplyTiles(Operand left, Operand right, Vector* result) const {
    float* const room = ThreadScratch<LaneProduct>(depth_ * (kRows + columns_ + kColumns) * Wide::kCount);
    Vector *const down = reinterpret_cast<Vector*>(room), *const panels = down + depth_ * kRows, *end = panels;
    for (int64_t next = 0; next < columns_; next += kColumns) {
      end = PackPanel<kColumns>(right, std::min(next, columns_ - kColumns), columns_, end);
    }
    for (int64_t next_row = 0; next_row < rows_; next_row += kRows) {
      const int64_t row = std::min(next_row, rows_ - kRows);
      PackPanel<kRows>(left, row, rows_, down);
      for (int64_t next = 0; next < columns_; next += kColumns) {
        Tile<kRows, kColumns>(down, panels + next * depth_, result + row * columns_ + std::min(next, columns_ - kColumns));
      }
    }
  }

  template <int kRows, int kColumns>
  void Tile(const Vector* down, const Vector* across, Vector* result) const {
    constexpr bool kIsTall = kRows >= kColumns;
    constexpr int kLong = kIsTall ? kRows : kColumns, kShort = kIsTall ? kColumns : kRows;
    const Vector *longer = kIsTall ? down : across, *shorter = kIsTall ? across : down;
    const int64_t stride = columns_;
    Vector sums[kLong][kShort] = {};
    for (int64_t left = depth_; left > 0; --left, longer += kLong, shorter += kShort) {
      Vector held[kShort];
#pragma GCC unroll 4
      for (int at = 0; at < kShort; ++at) held[at] = shorter[at];
#pragma GCC unroll 4
      for (int along = 0; along < kLong; ++along) {
        const Vector factor = longer[along];
#pragma GCC unroll 4
        for (int at = 0; at < kShort; ++at) sums[along][at] += factor * held[at];
      }
    }
#pragma GCC unroll 4
    for (int along = 0; along < kLong; ++along) {
#pragma GCC unroll 4
      for (int at = 0; at < kShort; ++at) result[kIsTall ? along * stride + at : at * stride + along] = sums[along][at];
    }
  }

  const int64_t depth_, rows_, columns_;
};

}  // namespace slotgraph
