// A blocked dense matrix product. A block of the right matrix is packed into the second-level cache, and multiplied by
// a few rows of the left at a time, which stay in the first-level cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#include "base/prefetch.h"
#include "kernels/packing.h"

namespace slotgraph {

constexpr int kTileRows = 6;
constexpr int64_t kBlockColumns = 256, kBlockDepth = 216;

inline float* PackingRoom() {
  struct alignas(64) Room {
    float values[kBlockDepth * kBlockColumns];
  };
  static thread_local const std::unique_ptr<Room> room(new Room);
  return room->values;
}

// Computes one rectangle of a product's result, up to kBlockColumns wide.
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
      float* panel = packed_;
      for (int64_t column = columns_.begin; column < columns_.end; column += kPanel, panel += kPanel * depth_.size()) {
        Pack(Wide{}, product_.right, depth_, {column, std::min(column + kPanel, columns_.end)}, panel, kPanel);
      }
      for (int64_t row = rows_.begin; row < rows_.end; row += kTileRows) MultiplyRows(row);
    }
  }

 private:
  using Vector = typename Wide::Vector;

  bool GoesOn() const { return depth_.begin || product_.adds; }

  // Multiplies kTileRows rows by the packed block. A tile that runs past the last row repeats that row.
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
    // In a transposed matrix, a row's values lie far apart, often in few of the cache's sets, so they are copied first.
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

  // Computes the last, narrower tile. Unless its width is a whole number of vectors, it works on a padded copy.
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
      if (GoesOn()) std::copy_n(result[at] + column, width, copy[at]);
    }
    Tile<kStride, kCount>(left, right, bias, rows, 0);
    for (int at = 0; at < kTileRows; ++at) std::copy_n(copy[at], width, result[at] + column);
  }

  template <int kStride, int kCount>
  void Tile(const float* const* left, const float* right, const float* bias, float* const* result, int64_t column) const {
    Vector sums[kTileRows][kCount] = {};
#pragma GCC unroll 8
    for (int at = 0; at < kTileRows; ++at) {
      const float* earlier = GoesOn() ? result[at] : bias;
#pragma GCC unroll 4
      for (int vector = 0; vector < kCount; ++vector) {
        if (earlier) sums[at][vector] = Wide::At(earlier + column + vector * kLanes);
      }
      for (int end = kCount * kLanes; end > 0; end -= 16) __builtin_prefetch(result[at] + column + kPanel + end - 1, 1);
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
        for (int vector = 0; vector < kCount; ++vector) AddProduct(Wide{}, sums[at][vector], factor, across[vector]);
      }
    }
    const bool rectify = product_.relu && depth_.end == product_.depth;
#pragma GCC unroll 8
    for (int at = 0; at < kTileRows; ++at) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kCount; ++vector) {
        Vector sum = sums[at][vector];
        if (rectify) Rectify(Wide{}, sum);
        Wide::At(result[at] + column + vector * kLanes) = sum;
      }
    }
  }

  const Product product_;
  const Range rows_, columns_;
  Range depth_ = {};
  float* const packed_ = PackingRoom();
};

// Computes a product on this thread. It is compiled once, in layer_kernels.cc, rather than into each caller.
void MultiplyAlone(const Product& product);

}  // namespace slotgraph
