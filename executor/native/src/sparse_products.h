// A matrix product that skips the left matrix's zeros. After a ReLU, half or more of the activations and of
// their gradients are zeros. The sums are those of the dense product, bit for bit.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "packing.h"
#include "prefetch.h"

namespace slotgraph {

constexpr int64_t kSparseRows = 208;  // whose part of the result stays in the second-level cache
constexpr int64_t kLeastSparseRows = 32;  // that make up for packing

// Skipping costs a load for each multiplication.
inline bool AreLoadsScarce(int lanes) { return lanes > 8 && !has_quick_loads; }

// About what part of a dense product's time it takes, by a sample of the left matrix.
inline float CostOfSkippingZeros(const Product& product, int lanes) {
  constexpr uint64_t kSamples = 256;
  if (product.rows < kLeastSparseRows || product.columns < 8 * lanes) return INFINITY;
  uint64_t others = 0;
  for (uint64_t sample = 0, size = product.rows * product.depth; sample < kSamples; ++sample) {
    others += product.left.values[SamplePlace(sample, size)] != 0;
  }
  return others / (kSamples * (AreLoadsScarce(lanes) ? 0.35f : 0.55f));
}

// A bit for each value that isn't zero. `count` is at most 64.
inline uint64_t NonZeros(const float* values, int64_t count) {
  uint64_t bits = 0;
  int64_t at = 0;
#if defined(__x86_64__)
  for (; at + 4 <= count; at += 4) {
    bits |= static_cast<uint64_t>(_mm_movemask_ps(_mm_cmpneq_ps(_mm_loadu_ps(values + at), _mm_setzero_ps()))) << at;
  }
#endif
  for (; at < count; ++at) bits |= static_cast<uint64_t>(values[at] != 0) << at;
  return bits;
}

// Up to kSparseRows rows of a product's result. A panel of the right matrix stays in the first-level cache,
// and each row adds up those of its rows that it has a factor for.
template <typename Wide>
class SparseProductPart {
 public:
  SparseProductPart(const Product& product, Range rows) : product_(product), rows_(rows) {}

  void Multiply() {
    const int64_t panels = PartsOf(product_.columns, kVectors * kLanes);
    const int64_t blocks = PartsOf(product_.depth, AreLoadsScarce(kLanes) ? kDepth / 2 : kDepth);
    for (int64_t block = 0; block < blocks; ++block) {
      depth_ = EvenPart(product_.depth, kLanes, block, blocks);
      Pack(Wide{}, product_.left, rows_, depth_, left_, kDepth);
      for (int64_t row = 0; row < rows_.size(); ++row) factors_[row] = NonZeros(left_ + row * kDepth, depth_.size());
      for (int64_t panel = 0; panel < panels; ++panel) {
        MultiplyPanel<kVectors>(EvenPart(product_.columns, kLanes, panel, panels));
      }
    }
  }

 private:
  static constexpr int kLanes = Wide::kCount, kVectors = kLanes > 8 ? 9 : 10, kDepth = 64;
  static_assert(kSparseRows * kDepth + (kDepth + kSparseRows) * kVectors * kLanes <= kPackingFloats);

  template <int kCount>
  void MultiplyPanel(Range columns) const {
    constexpr int kWidth = kCount * kLanes;
    if constexpr (kCount > kVectors / 2) {
      if (columns.size() <= kWidth - kLanes) return MultiplyPanel<kCount - 1>(columns);
    }
    Pack(Wide{}, product_.right, depth_, columns, right_, kWidth);
    float bias[kWidth] = {};
    if (product_.bias) std::copy_n(product_.bias + columns.begin, columns.size(), bias);
    const bool first = !depth_.begin, last = depth_.end == product_.depth, rectify = product_.relu && last;
    // The last panel may be narrower. It works on a copy then, so that whole vectors fit.
    const bool narrow = columns.size() < kWidth;
    const int64_t stride = narrow ? kWidth : product_.columns;
    float* const result = product_.result + rows_.begin * product_.columns + columns.begin;
    float* to = narrow ? copy_ : result;
    const float *left = left_, *right = right_;
    const int64_t depth = depth_.size();
    for (int64_t row = 0, rows = rows_.size(); row < rows; ++row, to += stride, left += kDepth) {
      typename Wide::Vector sums[kCount];
#pragma GCC unroll 16
      for (int at = 0; at < kCount; ++at) sums[at] = Wide::At((first ? bias : to) + at * kLanes);
      for (int at = 0; at < kWidth + 15; at += 16) __builtin_prefetch(to + 2 * stride + at, 1);
      for (int at = 0; at < depth; at += 16) __builtin_prefetch(left + 2 * kDepth + at);
      for (uint64_t factors = factors_[row]; factors; factors &= factors - 1) {
        const uint64_t k = __builtin_ctzll(factors);
        const float factor = left[k], *values = right + k * kWidth;
#pragma GCC unroll 16
        for (int at = 0; at < kCount; ++at) sums[at] += factor * Wide::At(values + at * kLanes);
      }
#pragma GCC unroll 16
      for (int at = 0; at < kCount; ++at) {
        if (rectify) sums[at] = sums[at] <= 0 ? typename Wide::Vector{} : sums[at];
        Wide::At(to + at * kLanes) = sums[at];
      }
      if (narrow && last) std::copy_n(to, columns.size(), result + row * product_.columns);
    }
  }

  const Product product_;
  const Range rows_;
  Range depth_ = {};
  float *const left_ = PackingRoom(), *const right_ = left_ + kSparseRows * kDepth;
  float* const copy_ = right_ + kDepth * kVectors * kLanes;
  uint64_t factors_[kSparseRows];
};

}  // namespace slotgraph
