// Products of bfloat16 operands, summed in float32. One instruction multiplies two neighbours along the depth, so each
// such pair is packed into the place of one float, and the float32 code runs on matrices of half the depth.
#pragma once

#include "base/range.h"
#include "kernels/packing.h"

namespace slotgraph {

#if defined(__x86_64__)
#define SLOTGRAPH_BFLOAT16 __attribute__((target("avx512f,avx512bw,avx512bf16,fma")))

inline bool HasRoundedProducts() { return lanes_in_use == 16 && !are_lanes_emulated && __builtin_cpu_supports("avx512bf16"); }

// Lanes that each hold a pair of bfloat16.
struct PairLanes : Lanes<16> {};

SLOTGRAPH_BFLOAT16 inline void AddProduct(PairLanes, PairLanes::Vector& sum, float pair, const PairLanes::Vector& pairs) {
  sum = _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)_mm512_set1_ps(pair));
}

SLOTGRAPH_BFLOAT16 inline uint64_t NonZeros(PairLanes, const PairLanes::Vector& x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)); }

template <typename Body>
SLOTGRAPH_BFLOAT16 __attribute__((flatten)) void WithPairs(Body body) { body(PairLanes{}); }

SLOTGRAPH_BFLOAT16 inline __mmask16 FirstLanes(int64_t count) { return (1 << std::clamp<int64_t>(count, 0, 16)) - 1; }

// Rounds a row, and pairs each value with its neighbour.
SLOTGRAPH_BFLOAT16 inline void PairNeighbours(const float* row, int64_t width, float* pairs) {
  int64_t at = 0;
  for (; at + 32 <= width; at += 32) {
    _mm512_storeu_ps(pairs + at / 2, (__m512)_mm512_cvtne2ps_pbh(_mm512_loadu_ps(row + at + 16), _mm512_loadu_ps(row + at)));
  }
  if (at == width) return;
  const __m512 low = _mm512_maskz_loadu_ps(FirstLanes(width - at), row + at), high = _mm512_maskz_loadu_ps(FirstLanes(width - at - 16), row + at + 16);
  _mm512_mask_storeu_ps(pairs + at / 2, FirstLanes((width - at + 1) / 2), (__m512)_mm512_cvtne2ps_pbh(high, low));
}

// Rounds two rows, and pairs each value with the one below. A second row of null is zeros.
SLOTGRAPH_BFLOAT16 inline void PairRows(const float* first, const float* second, int64_t width, float* pairs) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i interleaving = _mm512_add_epi32(_mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x10001)), _mm512_set1_epi32(16 << 16));
  const auto pair = [&](int64_t at, __mmask16 real) SLOTGRAPH_BFLOAT16 {
    const __m512 low = _mm512_maskz_loadu_ps(real, first + at), high = second ? _mm512_maskz_loadu_ps(real, second + at) : __m512{};
    _mm512_mask_storeu_epi32(pairs + at, real, _mm512_permutexvar_epi16(interleaving, (__m512i)_mm512_cvtne2ps_pbh(high, low)));
  };
  int64_t at = 0;
  for (; at + 16 <= width; at += 16) pair(at, 0xffff);
  if (at < width) pair(at, FirstLanes(width - at));
}
#else
inline bool HasRoundedProducts() { return false; }

template <typename Body>
void WithPairs(Body) {}

inline void PairNeighbours(const float*, int64_t, float*) {}
inline void PairRows(const float*, const float*, int64_t, float*) {}
#endif

// Rounds a matrix of `rows` by `depth` into `room`, and pairs it along the depth. It keeps the way that it is laid out.
class Pairing {
 public:
  Pairing(Matrix matrix, int64_t rows, int64_t depth, float* room) : matrix_(matrix), rows_(rows), depth_(depth), room_(room) {}

  Matrix paired() const { return IsAlongRows() ? Matrix{room_, Half(), 1} : Matrix{room_, 1, rows_}; }

  // Does one of several even shares of the work.
  void Run(int64_t share, int64_t shares) const {
    const Range own = EvenPart(IsAlongRows() ? rows_ : Half(), 1, share, shares);
    for (int64_t at = own.begin; at < own.end; ++at) {
      if (IsAlongRows()) {
        PairNeighbours(matrix_.values + at * matrix_.down, depth_, room_ + at * Half());
      } else {
        const float* first = matrix_.values + 2 * at * matrix_.across;
        PairRows(first, 2 * at + 1 < depth_ ? first + matrix_.across : nullptr, rows_, room_ + at * rows_);
      }
    }
  }

 private:
  bool IsAlongRows() const { return matrix_.across == 1; }
  int64_t Half() const { return PartsOf(depth_, 2); }

  Matrix matrix_;
  int64_t rows_, depth_;
  float* room_;
};

}  // namespace slotgraph
