// Finds the items that may be among a user's best, from 8-bit vectors. Reference: executor/metrics/search.py.
#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>
#include <vector>

#include "base/simd.h"
#include "bindings/arrays.h"

namespace slotgraph::tables {
namespace {

constexpr int kBlock = 64;  // items whose values stand side by side, for each dimension
constexpr float kNever = -std::numeric_limits<float>::infinity();

// GCC widens a vector of bytes a lane at a time, so x86 gets the instructions by name.
template <typename Wide>
inline void Widen(Wide, const int8_t* bytes, typename Wide::Vector& x) {
  for (int lane = 0; lane < Wide::kCount; ++lane) x[lane] = bytes[lane];
}

#if defined(__x86_64__)
__attribute__((target("avx512f"))) inline void Widen(Lanes<16>, const int8_t* bytes, Lanes<16>::Vector& x) {
  x = _mm512_maskz_cvtepi32_ps(-1, _mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}

__attribute__((target("avx2"))) inline void Widen(Lanes<8>, const int8_t* bytes, Lanes<8>::Vector& x) {
  x = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
}
#endif

// Finds the items whose scores may be within `margin` of the kth highest.
// `codes` is [blocks, dimensions, kBlock], and `scales` has a factor for each of their items. `items` gets the result,
// in rising order, and its length is the number of items.
int64_t FindShortlist(Array<const int8_t> codes, Array<const float> scales, Array<const float> user,
                      Array<const bool> allowed, int64_t k, float margin, Array<int64_t> items) {
  const int64_t size = items.size(), dimensions = user.size();
  if (k < 1 || size > int64_t(scales.size()) || scales.size() % kBlock || codes.size() != scales.size() * dimensions ||
      int64_t(allowed.size()) != size) {
    throw nb::value_error("the shortlist's arrays do not fit together");
  }
  const ReleasedFor released(size);
  // At least k items reach the kth highest of some groups' maxima, so lower scores can be skipped.
  std::vector<float> highest((4 * k / kBlock + 1) * kBlock, kNever);
  const std::unique_ptr<float[]> scores(new float[scales.size()]);
  int64_t count = 0;
  Vectorised([&](auto lanes) {
    using Vector = typename decltype(lanes)::Vector;
    constexpr int kLanes = lanes.kCount, kVectors = kBlock / kLanes;
    for (int64_t first = 0, group = 0; first < size; first += kBlock, group = (group + kBlock) % highest.size()) {
      const int8_t* block = codes.data() + first * dimensions;
      int8_t is_allowed[kBlock] = {};
      std::memcpy(is_allowed, allowed.data() + first, std::min<int64_t>(kBlock, size - first));
      Vector sums[kVectors] = {}, values;
      for (int64_t dimension = 0; dimension < dimensions; ++dimension, block += kBlock) {
        for (int at = 0; at < kVectors; ++at) {
          Widen(lanes, block + at * kLanes, values);
          sums[at] += user.data()[dimension] * values;
        }
      }
      for (int at = 0; at < kBlock; at += kLanes) {
        Widen(lanes, is_allowed + at, values);
        const Vector own = values != 0 ? sums[at / kLanes] * lanes.At(scales.data() + first + at) : Vector{} + kNever;
        const Vector most = lanes.At(&highest[group + at]);
        lanes.At(&scores[first + at]) = own;
        lanes.At(&highest[group + at]) = own > most ? own : most;
      }
    }
    std::nth_element(highest.begin(), highest.end() - k, highest.end());
    const float floor = std::max(highest.end()[-k] - margin, std::numeric_limits<float>::lowest());
    for (int64_t first = 0; first < size; first += kLanes) {
      const Vector passes = lanes.At(&scores[first]) >= floor ? Vector{} + 1 : Vector{};
      for (uint64_t bits = NonZeros(lanes, passes); bits; bits &= bits - 1) items.data()[count++] = first + __builtin_ctzll(bits);
    }
  });
  return count;
}

}  // namespace
}  // namespace slotgraph::tables

void BindSearch(nb::module_& module) {
  using namespace nb::literals;
  module.def("shortlist", slotgraph::tables::FindShortlist, "codes"_a, "scales"_a, "user"_a, "allowed"_a, "k"_a, "margin"_a, "items"_a.noconvert());
}
