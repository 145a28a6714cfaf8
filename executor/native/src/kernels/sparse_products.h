// A matrix product that skips the left matrix's zeros. After a ReLU, half or more of the activations and of
// their gradients are zeros. The sums are those of the dense product, bit for bit.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>

#include "kernels/packing.h"

namespace slotgraph {

constexpr int64_t kSparseRows = 512;  // the most rows whose sums for a panel stay in the second-level cache
constexpr int64_t kLeastSparseRows = 32;  // the fewest rows that make up for packing

// Returns whether loads are the bottleneck on this processor. Skipping zeros costs a load for each multiplication.
inline bool AreLoadsScarce(int lanes) { return lanes > 8 && !has_quick_loads; }

// Estimates the time when zeros are skipped, as a fraction of the dense product's, from a sample of the left matrix.
inline float CostOfSkippingZeros(const Product& product, int lanes) {
  constexpr uint64_t kSamples = 256;
  if (product.rows < kLeastSparseRows || product.columns < 8 * lanes) return INFINITY;
  uint64_t others = 0;
  for (uint64_t sample = 0, size = product.rows * product.depth; sample < kSamples; ++sample) {
    uint32_t bits;  // not a float, as it may be a pair of bfloat16
    std::memcpy(&bits, product.left.values + SamplePlace(sample, size), sizeof bits);
    others += bits << 1 != 0;
  }
  // The share of nonzeros at which the two ways break even.
  const float even_share = AreLoadsScarce(lanes) ? 0.35f : lanes > 8 ? 0.55f : 0.7f;
  return others / (kSamples * even_share);
}

// Computes up to kSparseRows rows of a product's result, a panel of columns at a time. A block of the panel stays in
// the first-level cache, and each result row adds up the block's rows for which it has a nonzero factor.
template <typename Wide>
class SparseProductPart {
 public:
  // A `mirrored` product's result is stored transposed.
  SparseProductPart(const Product& product, Range rows, bool mirrored) : product_(product), rows_(rows), mirrored_(mirrored) {}

  void Multiply() const {
    const int64_t panels = PartsOf(product_.columns, kVectors * kLanes);
    // A round has as many blocks as there is room for.
    for (int64_t round = 0, rounds = PartsOf(blocks_, kLeftRows / rows_.size()); round < rounds; ++round) {
      const Range blocks = EvenPart(blocks_, 1, round, rounds);
      for (int64_t block = blocks.begin; block < blocks.end; ++block) PackLeft(Depth(block), (block - blocks.begin) * rows_.size());
      for (int64_t panel = 0; panel < panels; ++panel) {
        MultiplyPanel<kVectors>(blocks, EvenPart(product_.columns, kLanes, panel, panels));
      }
    }
  }

 private:
  using Vector = typename Wide::Vector;
  static constexpr int kLanes = Wide::kCount, kVectors = kLanes > 8 ? 9 : 10, kDepth = 64, kLeftRows = 4096;

  struct alignas(64) Room {
    float left[kLeftRows][kDepth], right[kDepth * kVectors * kLanes], sums[kSparseRows * kVectors * kLanes];
    uint64_t factors[kLeftRows];  // a bit for each value of `left` that isn't zero
  };

  template <typename Float>
  struct Rows {
    Float* values;
    int64_t stride;
  };

  static Room& OwnRoom() {
    static thread_local const std::unique_ptr<Room> room(new Room);
    return *room;
  }

  Range Depth(int64_t block) const { return EvenPart(product_.depth, kLanes, block, blocks_); }

  // Packs the left matrix a few rows at a time, so that their zeros are found while they are in the first-level cache.
  void PackLeft(Range depth, int64_t first) const {
    constexpr int64_t kAtOnce = 16;
    for (int64_t row = 0; row < rows_.size(); row += kAtOnce) {
      const int64_t end = std::min(row + kAtOnce, rows_.size());
      Pack(Wide{}, product_.left, {rows_.begin + row, rows_.begin + end}, depth, room_.left[first + row], kDepth);
      for (int64_t at = first + row; at < first + end; ++at) {
        uint64_t bits = 0;
        for (int64_t k = 0; k < depth.size(); k += kLanes) bits |= NonZeros(Wide{}, Wide::At(room_.left[at] + k)) << k;
        room_.factors[at] = bits;
      }
    }
  }

  template <int kCount>
  void MultiplyPanel(Range blocks, Range columns) const {
    constexpr int kWidth = kCount * kLanes;
    if constexpr (kCount > kVectors / 2) {
      if (columns.size() <= kWidth - kLanes) return MultiplyPanel<kCount - 1>(blocks, columns);
    }
    const Matrix result = mirrored_ ? Matrix{product_.result, 1, product_.rows} : Matrix{product_.result, product_.columns, 1};
    float* const corner = product_.result + rows_.begin * result.down + columns.begin * result.across;
    const bool fits = !mirrored_ && columns.size() == kWidth;  // so the last block can write the result itself
    float bias[kWidth] = {};
    if (product_.bias) std::copy_n(product_.bias + columns.begin, columns.size(), bias);
    if (blocks.begin || product_.adds) Pack(Wide{}, result, rows_, columns, room_.sums, kWidth);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      Pack(Wide{}, product_.right, Depth(block), columns, room_.right, kWidth);
      const auto from = block || product_.adds ? Rows<const float>{room_.sums, kWidth} : Rows<const float>{bias, 0};
      const auto to = fits && block + 1 == blocks.end ? Rows<float>{corner, result.down} : Rows<float>{room_.sums, kWidth};
      AddBlock<kCount>((block - blocks.begin) * rows_.size(), from, to, product_.relu && block + 1 == blocks_);
    }
    if (mirrored_) return Transpose(room_.sums, kWidth, rows_.size(), columns.size(), corner, result.across);
    for (int64_t row = 0; !fits && row < rows_.size(); ++row) {
      std::copy_n(room_.sums + row * kWidth, columns.size(), corner + row * result.down);
    }
  }

  // Adds one block's products to the sums. Its factors start at row `first` of the room.
  template <int kCount>
  void AddBlock(int64_t first, Rows<const float> from, Rows<float> to, bool rectify) const {
    constexpr int kWidth = kCount * kLanes;
    const Room& room = room_;
    const bool is_distant = to.values != room.sums;
    for (int64_t row = first, end = first + rows_.size(); row < end; ++row, from.values += from.stride, to.values += to.stride) {
      Vector sums[kCount];
#pragma GCC unroll 16
      for (int at = 0; at < kCount; ++at) sums[at] = Wide::At(from.values + at * kLanes);
      for (int at = 0; is_distant && at < kWidth + 15; at += 16) __builtin_prefetch(to.values + 2 * to.stride + at, 1);
      const float *const left = room.left[row], *const right = room.right;
      for (uint64_t factors = room.factors[row]; factors; factors &= factors - 1) {
        const uint64_t k = __builtin_ctzll(factors);
        const float factor = left[k], *values = right + k * kWidth;
#pragma GCC unroll 16
        for (int at = 0; at < kCount; ++at) AddProduct(Wide{}, sums[at], factor, Wide::At(values + at * kLanes));
      }
#pragma GCC unroll 16
      for (int at = 0; at < kCount; ++at) {
        if (rectify) Rectify(Wide{}, sums[at]);
        Wide::At(to.values + at * kLanes) = sums[at];
      }
    }
  }

  const Product product_;
  const Range rows_;
  const bool mirrored_;
  const int64_t blocks_ = PartsOf(product_.depth, AreLoadsScarce(kLanes) ? kDepth / 2 : kDepth);
  Room& room_ = OwnRoom();
};

}  // namespace slotgraph
