// The optimizers' update rules of graph/rules.py, on a float or a SIMD vector. `c` holds a rule's coefficients.
// `kRests` is true if a zero gradient changes nothing under the rule.
#pragma once

#include <tuple>

#include "base/simd.h"

namespace slotgraph {

struct Sgd {
  static constexpr char kName[] = "sgd";
  static constexpr bool kRests = true;
  static constexpr int kSlots = 0;
  template <typename Wide, typename V>
  static void Apply(Wide, const float* c, const V& gradient, V& weight, V&, V&) {
    weight -= c[0] * gradient;
  }
};

struct Momentum {
  static constexpr char kName[] = "momentum";
  static constexpr bool kRests = false;
  static constexpr int kSlots = 1;
  template <typename Wide, typename V>
  static void Apply(Wide, const float* c, const V& gradient, V& weight, V& velocity, V&) {
    velocity = c[0] * velocity + gradient;
    weight -= c[1] * velocity + c[2] * gradient;
  }
};

struct Adagrad {
  static constexpr char kName[] = "adagrad";
  static constexpr bool kRests = true;
  static constexpr int kSlots = 1;
  template <typename Wide, typename V>
  static void Apply(Wide, const float* c, const V& gradient, V& weight, V& squares, V&) {
    V root = squares += gradient * gradient;
    TakeRoot(Wide{}, root);
    weight -= c[0] * gradient / (root + c[1]);
  }
};

// Adagrad with one accumulator for the whole row, which sets the learning rate of a plain SGD step.
struct RowWiseAdagrad {
  static constexpr char kName[] = "row_wise_adagrad";
  static constexpr bool kRests = true;
  static constexpr int kSlots = -1;
  static float Rate(const float* c, float mean_square, float& squares) {
    squares += mean_square;
    return c[0] / (std::sqrt(squares) + c[1]);
  }
};

struct Adam {
  static constexpr char kName[] = "adam";
  static constexpr bool kRests = false;
  static constexpr int kSlots = 2;
  template <typename Wide, typename V>
  static void Apply(Wide, const float* c, const V& gradient, V& weight, V& mean, V& variance) {
    mean += c[0] * (gradient - mean);
    variance += c[1] * (gradient * gradient - variance);
    V root = variance * c[3];
    TakeRoot(Wide{}, root);
    weight -= c[2] * mean / (root + c[4]) + c[5] * weight;
  }
};

struct Ftrl {
  static constexpr char kName[] = "ftrl";
  static constexpr bool kRests = false;
  static constexpr int kSlots = 2;
  template <typename Wide, typename V>
  static void Apply(Wide, const float* c, const V& gradient, V& weight, V& linear, V& squares) {
    linear = squares == 0 ? -c[3] * weight : linear;
    V old_root = squares;
    V root = squares += gradient * gradient;
    TakeRoot(Wide{}, old_root);
    TakeRoot(Wide{}, root);
    linear = linear + c[0] * gradient - (root - old_root) * weight;
    const V limit = V{} + c[1];
    const V raised = linear < -limit ? -limit : linear;
    weight = ((raised > limit ? limit : raised) - linear) / (c[2] + root);
  }
};

using Rules = std::tuple<Sgd, Momentum, Adagrad, RowWiseAdagrad, Adam, Ftrl>;

// Calls visit(number, rule) for each rule.
template <typename Visit>
void ForEachRule(Visit visit) {
  int number = 0;
  std::apply([&](auto... rules) { (visit(number++, rules), ...); }, Rules{});
}

template <typename Visit>
void WithRule(int64_t wanted, Visit visit) {
  ForEachRule([&](int number, auto rule) {
    if (number == wanted) visit(rule);
  });
}

// What varies from step to step: one row of a kernel's `scalars`.
struct Scalars {
  float gradient_scale, l2, coefficients[6];
};

template <typename Rule, typename Widest>
void UpdateElements(Widest widest, const Scalars& scalars, int64_t begin, int64_t end, const float* gradient,
                    float* weights, float* const* slots) {
  ForVectors(widest, begin, end, [&](auto lanes, int64_t at) {
    typename decltype(lanes)::Vector weight = lanes.At(weights + at), state[2] = {}, value;
    for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot] = lanes.At(slots[slot] + at);
    value = scalars.gradient_scale * lanes.At(gradient + at) + scalars.l2 * weight;
    Rule::Apply(lanes, scalars.coefficients, value, weight, state[0], state[1]);
    lanes.At(weights + at) = weight;
    for (int slot = 0; slot < Rule::kSlots; ++slot) lanes.At(slots[slot] + at) = state[slot];
  });
}

}  // namespace slotgraph
