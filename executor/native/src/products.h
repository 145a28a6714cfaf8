// A matrix product. A block of the right matrix is packed into the second-level cache, and a few rows of the
// left, which stay in the first, run along it. Every sum runs in one order, however the result is cut up.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#include "prefetch.h"
#include "range.h"
#include "simd.h"

namespace slotgraph {

// Element (i, j) is at values[i * down + j * across], and one of the two strides is 1.
struct Matrix {
  const float* values;
  int64_t down, across;
};

// The depth is at least 4, and a left matrix that is transposed has at least 8 rows.
struct Product {
  Matrix left, right;
  const float* bias;  // may be null
  bool relu;
  float* result;
  int64_t rows, depth, columns;
};

constexpr int kTileRows = 6;
constexpr int64_t kBlockDepth = 216, kBlockColumns = 256;

inline float* PackingRoom() {
  struct alignas(64) Block {
    float values[kBlockDepth * kBlockColumns];
  };
  static thread_local const std::unique_ptr<Block> block(new Block);
  return block->values;
}

// One rectangle of a product's result, of up to kBlockColumns.
template <typename Wide>
class ProductPart {
 public:
  // A tile's sums fill most of the vector registers, of which AVX-512 has twice as many.
  static constexpr int kLanes = Wide::kCount, kVectors = kLanes == 16 ? 4 : 2, kPanel = kVectors * kLanes;

  ProductPart(const Product& product, Range rows, Range columns) : product_(product), rows_(rows), columns_(columns) {}

  void Multiply() {
    const int64_t blocks = PartsOf(product_.depth, kBlockDepth);
    for (int64_t block = 0; block < blocks; ++block) {
      depth_ = EvenPart(product_.depth, 1, block, blocks);
      Pack();
      for (int64_t row = rows_.begin; row < rows_.end; row += kTileRows) MultiplyRows(row);
    }
  }

 private:
  using Vector = typename Wide::Vector;

  // Panels of columns follow each other, each row by row.
  float* Packed(int64_t column) const {
    const int64_t offset = column - columns_.begin;
    return packed_ + offset / kPanel * kPanel * depth_.size() + offset % kPanel;
  }

  void Pack() const {
    const Matrix right = product_.right;
    const float* values = right.values + depth_.begin * right.down;
    const int64_t depth = depth_.size(), whole = columns_.end - columns_.size() % kLanes;
    for (int64_t first = 0; right.across == 1 && first < depth; first += 8) {
      for (int64_t column = columns_.begin; column < whole; column += kLanes) {
        float* to = Packed(column);
        for (int64_t k = first; k < std::min(first + 8, depth); ++k) {
          Wide::At(to + k * kPanel) = Wide::At(values + k * right.down + column);
        }
      }
    }
    for (int64_t column = columns_.begin; right.across != 1 && column < whole; column += 4) {
      float* to = Packed(column);
      for (int64_t next = 0; next < depth; next += 4) {
        const int64_t k = std::min(next, depth - 4);
        TransposeFour(values + column * right.across + k, right.across, to + k * kPanel);
      }
    }
    for (int64_t k = 0; whole < columns_.end && k < depth; ++k) {
      float* to = Packed(whole) + k * kPanel;
      Wide::At(to) = Vector{};
      for (int64_t column = whole; column < columns_.end; ++column) *to++ = values[k * right.down + column * right.across];
    }
  }

  static void TransposeFour(const float* from, int64_t stride, float* to) {
    using Four = Lanes<4>;
    const Four::Vector a = Four::At(from), b = Four::At(from + stride);
    const Four::Vector c = Four::At(from + 2 * stride), d = Four::At(from + 3 * stride);
    const Four::Vector pairs[] = {{a[0], b[0], a[1], b[1]}, {c[0], d[0], c[1], d[1]},
                                  {a[2], b[2], a[3], b[3]}, {c[2], d[2], c[3], d[3]}};
    for (int at = 0; at < 4; at += 2) {
      const Four::Vector low = pairs[at], high = pairs[at + 1];
      Four::At(to + at * kPanel) = Four::Vector{low[0], low[1], high[0], high[1]};
      Four::At(to + (at + 1) * kPanel) = Four::Vector{low[2], low[3], high[2], high[3]};
    }
  }

  // Past the last row, a tile repeats it.
  void MultiplyRows(int64_t first_row) const {
    const Matrix matrix = product_.left;
    const float* values = matrix.values + depth_.begin * matrix.across;
    const float* left[kTileRows];
    float* result[kTileRows];
    const auto row = [&](int at) { return std::min(first_row + at, rows_.end - 1); };
    for (int at = 0; at < kTileRows; ++at) result[at] = product_.result + row(at) * product_.columns;
    if (matrix.across == 1) {
      for (int at = 0; at < kTileRows; ++at) {
        left[at] = values + row(at) * matrix.down;
        Prefetch(left[at] + kTileRows * matrix.down, depth_.size());
      }
      return MultiplyPanels<1>(left, result);
    }
    // A row's values lie far apart, often in few of the cache's sets.
    alignas(64) float gathered[kBlockDepth][8];
    const int64_t start = std::min(first_row, product_.rows - 8);
    for (int64_t k = 0; k < depth_.size(); ++k, values += matrix.across) {
      __builtin_prefetch(values + start + 24, 0, 2);
      std::memcpy(gathered[k], values + start, sizeof gathered[k]);
    }
    for (int at = 0; at < kTileRows; ++at) left[at] = *gathered + row(at) - start;
    MultiplyPanels<8>(left, result);
  }

  template <int kStride>
  void MultiplyPanels(const float* const* left, float* const* result) const {
    const float* right = packed_;
    int64_t column = columns_.begin;
    for (; column + kPanel <= columns_.end; column += kPanel, right += kPanel * depth_.size()) {
      Tile<kStride, kVectors>(left, right, product_.bias, result, column);
    }
    if (column < columns_.end) LastTile<kStride, kVectors>(left, right, result, column);
  }

  // A narrower one works on a copy, so that whole vectors fit.
  template <int kStride, int kCount>
  void LastTile(const float* const* left, const float* right, float* const* result, int64_t column) const {
    const int64_t width = columns_.end - column;
    if constexpr (kCount > 1) {
      if (width <= (kCount - 1) * kLanes) return LastTile<kStride, kCount - 1>(left, right, result, column);
    }
    if (width == kCount * kLanes) return Tile<kStride, kCount>(left, right, product_.bias, result, column);
    float bias[kCount * kLanes] = {}, copy[kTileRows][kCount * kLanes] = {}, *rows[kTileRows];
    if (product_.bias) std::copy_n(product_.bias + column, width, bias);
    for (int at = 0; at < kTileRows; ++at) {
      rows[at] = copy[at];
      if (depth_.begin) std::copy_n(result[at] + column, width, copy[at]);
    }
    Tile<kStride, kCount>(left, right, bias, rows, 0);
    for (int at = 0; at < kTileRows; ++at) std::copy_n(copy[at], width, result[at] + column);
  }

  template <int kStride, int kCount>
  void Tile(const float* const* left, const float* right, const float* bias, float* const* result, int64_t column) const {
    Vector sums[kTileRows][kCount] = {};
    for (int at = 0; at < kTileRows; ++at) {
      for (int end = kCount * kLanes; end > 0; end -= 16) __builtin_prefetch(result[at] + column + end - 1, 1);
    }
#pragma GCC unroll 4
    for (int64_t k = 0, end = depth_.size() * kStride; k != end; k += kStride, right += kPanel) {
      Vector across[kCount];
#pragma GCC unroll 4
      for (int vector = 0; vector < kCount; ++vector) across[vector] = Wide::At(right + vector * kLanes);
#pragma GCC unroll 8
      for (int at = 0; at < kTileRows; ++at) {
        const float factor = left[at][k];
#pragma GCC unroll 4
        for (int vector = 0; vector < kCount; ++vector) sums[at][vector] += factor * across[vector];
      }
    }
    if (depth_.begin || bias) {
#pragma GCC unroll 8
      for (int at = 0; at < kTileRows; ++at) {
        const float* earlier = (depth_.begin ? result[at] : bias) + column;
#pragma GCC unroll 4
        for (int vector = 0; vector < kCount; ++vector) sums[at][vector] += Wide::At(earlier + vector * kLanes);
      }
    }
    const bool rectify = product_.relu && depth_.end == product_.depth;
#pragma GCC unroll 8
    for (int at = 0; at < kTileRows; ++at) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kCount; ++vector) {
        Vector sum = sums[at][vector];
        if (rectify) sum = sum <= 0 ? Vector{} : sum;
        Wide::At(result[at] + column + vector * kLanes) = sum;
      }
    }
  }

  const Product product_;
  const Range rows_, columns_;
  Range depth_ = {};
  float* const packed_ = PackingRoom();
};

}  // namespace slotgraph
