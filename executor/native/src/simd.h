// Loops written once, in fixed-size chunks that the compiler vectorises, and compiled for each
// instruction set. The order of additions never depends on the set, so neither do the results.
#pragma once

#include <cstdint>
#include <type_traits>

namespace slotgraph {

template <int N>
using Lanes = std::integral_constant<int, N>;

// Calls body(Lanes<N>, column) over [0, width), in the widest chunks that fit.
template <int Widest = 16, typename Body>
inline void ForChunks(int64_t width, Body body) {
  int64_t column = 0;
  if constexpr (Widest > 16) {
    for (; column + Widest <= width; column += Widest) body(Lanes<Widest>{}, column);
  }
  for (; column + 16 <= width; column += 16) body(Lanes<16>{}, column);
  for (; column + 4 <= width; column += 4) body(Lanes<4>{}, column);
  for (; column < width; ++column) body(Lanes<1>{}, column);
}

// Sums that are kept lane by lane, and added together in a fixed order.
struct LaneSums {
  float lanes[16] = {};

  float Total() const {
    float total = 0;
    for (float lane : lanes) total += lane;
    return total;
  }
};

inline void Prefetch(const float* first, int64_t count) {
  const auto end = reinterpret_cast<uintptr_t>(first + count);
  for (auto line = reinterpret_cast<uintptr_t>(first) & ~uintptr_t{63}; line < end; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

// How many rows ahead to prefetch, to keep a few dozen cache lines on their way.
inline int64_t PrefetchDistance(int64_t row_floats) { return 4 + 768 / (row_floats + 16); }

#if defined(__x86_64__)
template <typename Body>
__attribute__((target("avx512f"), flatten)) void WithAvx512(Body body) { body(); }

template <typename Body>
__attribute__((target("avx2"), flatten)) void WithAvx2(Body body) { body(); }
#endif

template <typename Body>
__attribute__((flatten)) void WithBaseline(Body body) { body(); }

template <typename Body>
void Vectorised(Body body) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return WithAvx512(body);
  if (__builtin_cpu_supports("avx2")) return WithAvx2(body);
#endif
  WithBaseline(body);
}

}  // namespace slotgraph
