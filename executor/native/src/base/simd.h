// SIMD helpers: loops are written once over the compiler's vector types, and built for each instruction set.
#pragma once

#include <cmath>
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace slotgraph {

// A SIMD vector of N floats at any alignment. `Lanes<1>::Vector` is a plain float.
template <int N>
struct Lanes {
  static constexpr int kCount = N;
  typedef float Vector __attribute__((vector_size(4 * N), aligned(4), may_alias));
  static Vector& At(float* values) { return *reinterpret_cast<Vector*>(values); }
  static const Vector& At(const float* values) { return *reinterpret_cast<const Vector*>(values); }
};

template <>
struct Lanes<1> {
  static constexpr int kCount = 1;
  using Vector = float;
  static float& At(float* values) { return *values; }
  static const float& At(const float* values) { return *values; }
};

// N lanes on a processor that lacks the instructions for them. The compiler splits each vector into baseline ones.
template <int N>
struct EmulatedLanes : Lanes<N> {};

// Takes each lane's square root. It works in place, since how a wide vector is passed depends on the instruction set.
template <typename Wide>
inline void TakeRoot(Wide, typename Wide::Vector& x) {
  for (unsigned lane = 0; lane < sizeof x / sizeof(float); ++lane) x[lane] = std::sqrt(x[lane]);
}

inline void TakeRoot(Lanes<1>, float& x) { x = std::sqrt(x); }

// Returns a mask with a bit for each lane that isn't zero.
template <typename Wide>
inline uint64_t NonZeros(Wide, const typename Wide::Vector& x) {
  uint64_t bits = 0;
  for (unsigned lane = 0; lane < sizeof x / sizeof(float); ++lane) bits |= uint64_t{x[lane] != 0} << lane;
  return bits;
}

// Multiply-add and ReLU, which matrix products unroll many times. The emulated versions are not inlined, since that
// would triple the build time.
template <typename Wide>
inline void AddProduct(Wide, typename Wide::Vector& sum, float factor, const typename Wide::Vector& x) { sum += factor * x; }

template <typename Wide>
inline void Rectify(Wide, typename Wide::Vector& x) { x = x <= 0 ? typename Wide::Vector{} : x; }

template <int N>
__attribute__((noinline)) void AddProduct(EmulatedLanes<N>, typename Lanes<N>::Vector& sum, float factor, const typename Lanes<N>::Vector& x) {
  AddProduct(Lanes<N>{}, sum, factor, x);
}

template <int N>
__attribute__((noinline)) void Rectify(EmulatedLanes<N>, typename Lanes<N>::Vector& x) { Rectify(Lanes<N>{}, x); }

// Calls body(lanes, column) over [column, width), in the widest vectors that fit.
template <typename Widest, typename Body>
inline void ForVectors(Widest widest, int64_t column, int64_t width, Body body) {
  for (; column + Widest::kCount <= width; column += Widest::kCount) body(widest, column);
  if constexpr (Widest::kCount > 4) {
    for (; column + 4 <= width; column += 4) body(Lanes<4>{}, column);
  }
  for (; column < width; ++column) body(Lanes<1>{}, column);
}

// A running sum of vectors of N, 4 or 1 lanes. The lanes are only added together at the end.
template <int N>
class LaneSum {
 public:
  template <typename Vector>
  void Add(const Vector& x) {
    if constexpr (sizeof x == sizeof wide_) wide_ += x;
    else if constexpr (sizeof x == sizeof narrow_) narrow_ += x;
    else single_ += x;
  }

  float Total() const {
    float total = single_;
    for (int lane = 0; lane < N; ++lane) total += wide_[lane];
    for (int lane = 0; lane < 4; ++lane) total += narrow_[lane];
    return total;
  }

 private:
  typename Lanes<N>::Vector wide_ = {};
  Lanes<4>::Vector narrow_ = {};
  float single_ = 0;
};

// Sums a vector's lanes, by adding its halves.
template <typename Vector>
inline float SumOfLanes(const Vector& x) {
  using Half = Lanes<sizeof x / sizeof(float) / 2>;
  const float* lanes = reinterpret_cast<const float*>(&x);
  if constexpr (Half::kCount == 1) return lanes[0] + lanes[1];
  else return SumOfLanes(typename Half::Vector(Half::At(lanes) + Half::At(lanes + Half::kCount)));
}

// Sums the squares of `width` values in each of `rows` rows. Four accumulators hide the additions' latency.
template <typename Widest>
float SumOfSquares(Widest widest, const float* values, int64_t width, int64_t rows = 1, int64_t stride = 0) {
  LaneSum<Widest::kCount> sums[4];
  for (; rows > 0; --rows, values += stride) {
    const auto square = [&](auto lanes, int64_t at, auto& sum) { sum.Add(lanes.At(values + at) * lanes.At(values + at)); };
    int64_t column = 0;
    while (column + 4 * widest.kCount <= width) {
      for (int at = 0; at < 4; ++at, column += widest.kCount) square(widest, column, sums[at]);
    }
    ForVectors(widest, column, width, [&](auto lanes, int64_t at) { square(lanes, at, sums[0]); });
  }
  return sums[0].Total() + sums[1].Total() + sums[2].Total() + sums[3].Total();
}

#if defined(__x86_64__)
__attribute__((target("avx512f"))) inline void TakeRoot(Lanes<16>, Lanes<16>::Vector& x) { x = _mm512_maskz_sqrt_ps(-1, x); }
__attribute__((target("avx2"))) inline void TakeRoot(Lanes<8>, Lanes<8>::Vector& x) { x = _mm256_sqrt_ps(x); }
inline void TakeRoot(Lanes<4>, Lanes<4>::Vector& x) { x = _mm_sqrt_ps(x); }

__attribute__((target("avx512f"))) inline uint64_t NonZeros(Lanes<16>, const Lanes<16>::Vector& x) { return _mm512_cmp_ps_mask(x, __m512{}, _CMP_NEQ_UQ); }
__attribute__((target("avx2"))) inline uint64_t NonZeros(Lanes<8>, const Lanes<8>::Vector& x) { return _mm256_movemask_ps(__m256(x != 0)); }
inline uint64_t NonZeros(Lanes<4>, const Lanes<4>::Vector& x) { return _mm_movemask_ps(__m128(x != 0)); }

// FMA is enabled too, since AVX-512F alone has none for four floats, and a row's last columns would round differently.
template <typename Body>
__attribute__((target("avx512f,fma"), flatten)) void WithAvx512(Body body) { body(Lanes<16>{}); }

template <typename Body>
__attribute__((target("avx2,fma"), flatten)) void WithAvx2(Body body) { body(Lanes<8>{}); }
#endif

template <typename Body>
__attribute__((flatten)) void WithBaseline(Body body) { body(Lanes<4>{}); }

// True on AMD's processors, which load wide vectors as fast as they multiply them, and can have many more L1 misses in
// flight than Intel's. It only chooses among code paths that give the same bits.
#if defined(__x86_64__)
inline bool has_quick_loads = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
inline bool has_quick_loads = false;
#endif

// Returns the most lanes that this processor has instructions for.
inline int NativeLanes() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return __builtin_cpu_supports("avx512f") ? 16 : 8;
#endif
  return 4;
}

// Only tests and benchmarks change these, to run the code for other processors.
inline int lanes_in_use = NativeLanes();
inline bool are_lanes_emulated = false;

template <int N, typename Body>
__attribute__((cold, noinline)) void WithEmulation(Body body) { body(EmulatedLanes<N>{}); }

// Calls body(lanes) with the widest lanes that this processor has.
template <typename Body>
void Vectorised(Body body) {
  if (are_lanes_emulated) return lanes_in_use == 16 ? WithEmulation<16>(body) : WithEmulation<8>(body);
#if defined(__x86_64__)
  if (lanes_in_use == 16) return WithAvx512(body);
  if (lanes_in_use == 8) return WithAvx2(body);
#endif
  WithBaseline(body);
}

}  // namespace slotgraph
