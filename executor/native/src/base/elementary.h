// Elementary functions on SIMD vectors, accurate to an ulp or two. They work in place, as TakeRoot does.
#pragma once

#include <cmath>
#include <initializer_list>

namespace slotgraph {

// Sets x to max(x, y), or to NaN if either is NaN. GCC would not vectorise a nested conditional.
template <typename Vector>
inline void Raise(Vector& x, const Vector& y) {
  x = (x > y ? x : y) + (x == x ? Vector{} : x);
}

// Computes exp(x) as 2^n times a polynomial of the remainder. Results below about 1e-38 become 0, and those above about
// 2e38 become infinity.
template <typename Vector>
inline void Exponentiate(Vector& x) {
  using Whole = decltype(x < x);
  constexpr float kRounder = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vector shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
  const Vector rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Vector series = rest * (1.0f / 720) + 1.0f / 120;
  for (float coefficient : {1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * rest + coefficient;
  series *= reinterpret_cast<Vector>((reinterpret_cast<Whole>(shifted) + 127) << 23);
  series = x < -87.0f ? Vector{} : series;
  x = x > 88.3f ? Vector{} + INFINITY : series;
}

// Computes log(x). With x = m * 2^n and m near 1, log(m) is 2 * atanh((m - 1) / (m + 1)).
template <typename Vector>
inline void TakeLogarithm(Vector& x) {
  using Whole = decltype(x < x);
  constexpr int kRootOfHalf = 0x3f3504f3;
  const Whole bits = reinterpret_cast<Whole>(x), n = (bits - kRootOfHalf) >> 23;
  const Vector m = reinterpret_cast<Vector>(bits - (n << 23)), ratio = (m - 1) / (m + 1), square = ratio * ratio;
  Vector series = square * (2.0f / 9) + 2.0f / 7;
  for (float coefficient : {2.0f / 5, 2.0f / 3, 2.0f}) series = series * square + coefficient;
  series = series * ratio + __builtin_convertvector(n, Vector) * 0.693147181f;
  series = x < INFINITY ? series : x;
  series = x == 0 ? Vector{} - INFINITY : series;
  x = x < 0 ? Vector{} + NAN : series;
}

// Computes log(1 + x). The last term corrects for the rounding of 1 + x.
template <typename Vector>
inline void TakeLogarithmOfOnePlus(Vector& x) {
  const Vector sum = x + 1, lost = (x - (sum - 1)) / sum;
  x = sum;
  TakeLogarithm(x);
  x += lost == lost ? lost : Vector{};
}

template <typename Vector>
inline void TakeSigmoid(Vector& x) {
  x = -x;
  Exponentiate(x);
  x = 1 / (1 + x);
}

// Computes tanh(x). Near 0 it uses a series, since the formula with exp would lose digits there.
template <typename Vector>
inline void TakeTanh(Vector& x) {
  const Vector square = x * x;
  Vector series = square * (62.0f / 2835) - 17.0f / 315, power = x + x;
  for (float coefficient : {2.0f / 15, -1.0f / 3, 1.0f}) series = series * square + coefficient;
  Exponentiate(power);
  x = square < 0.09f ? series * x : 1 - 2 / (power + 1);
}

}  // namespace slotgraph
