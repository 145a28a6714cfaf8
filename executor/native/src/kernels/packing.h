// The operands of a matrix product, and the packing of their blocks into cache-friendly buffers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/range.h"
#include "base/simd.h"

namespace slotgraph {

// Element (i, j) is at values[i * down + j * across], and one of the two strides is 1.
struct Matrix {
  const float* values;
  int64_t down, across;

  Matrix Transposed() const { return {values, across, down}; }
};

// Describes result = left * right + bias, with an optional ReLU. A transposed left matrix must have at least 8 rows.
// Each sum starts from the bias and runs along the depth in order, so it doesn't depend on how the work is split.
struct Product {
  Matrix left, right;
  const float* bias;  // may be null
  bool relu;
  float* result;
  int64_t rows, depth, columns;
  bool adds = false;  // whether the sums start from the result, instead of the bias
  bool is_paired = false;  // whether each operand value is a pair of bfloat16, as in rounded_products.h
};

inline void TransposeFour(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  using Four = Lanes<4>;
  const Four::Vector a = Four::At(from), b = Four::At(from + from_stride);
  const Four::Vector c = Four::At(from + 2 * from_stride), d = Four::At(from + 3 * from_stride);
  const Four::Vector pairs[] = {{a[0], b[0], a[1], b[1]}, {c[0], d[0], c[1], d[1]},
                                {a[2], b[2], a[3], b[3]}, {c[2], d[2], c[3], d[3]}};
  for (int at = 0; at < 4; at += 2) {
    const Four::Vector low = pairs[at], high = pairs[at + 1];
    Four::At(to + at * to_stride) = Four::Vector{low[0], low[1], high[0], high[1]};
    Four::At(to + (at + 1) * to_stride) = Four::Vector{low[2], low[3], high[2], high[3]};
  }
}

// Transposes a matrix. Both of its sizes must be at least 4.
inline void Transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  for (int64_t next_column = 0; next_column < columns; next_column += 4) {
    for (int64_t next_row = 0; next_row < rows; next_row += 4) {
      const int64_t row = std::min(next_row, rows - 4), column = std::min(next_column, columns - 4);
      TransposeFour(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride);
    }
  }
}

// Copies a rectangle row by row, `stride` apart, with zeros up to the end of each row's last vector.
template <typename Wide>
void Pack(Wide, Matrix matrix, Range rows, Range columns, float* to, int64_t stride) {
  const float* from = matrix.values + rows.begin * matrix.down + columns.begin * matrix.across;
  const int64_t height = rows.size(), width = columns.size();
  const int64_t whole = matrix.across == 1 || height >= 4 ? width - width % Wide::kCount : 0;
  for (int64_t row = 0; matrix.across == 1 && row < height; ++row) {
    for (int64_t at = 0; at < whole; at += Wide::kCount) Wide::At(to + row * stride + at) = Wide::At(from + row * matrix.down + at);
  }
  for (int64_t at = 0; matrix.across != 1 && at < whole; at += 4) {
    for (int64_t next = 0; next < height; next += 4) {
      const int64_t row = std::min(next, height - 4);
      TransposeFour(from + at * matrix.across + row, matrix.across, to + row * stride + at, stride);
    }
  }
  for (int64_t row = 0; whole < width && row < height; ++row) {
    Wide::At(to + row * stride + (width - 1) / Wide::kCount * Wide::kCount) = typename Wide::Vector{};
    for (int64_t at = whole; at < width; ++at) to[row * stride + at] = from[row * matrix.down + at * matrix.across];
  }
}

}  // namespace slotgraph
