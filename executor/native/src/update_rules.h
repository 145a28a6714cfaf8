// The rules of graph/rules.py, one element at a time. `c` holds a rule's coefficients.
#pragma once

#include <algorithm>
#include <cmath>
#include <tuple>

namespace slotgraph {

struct Sgd {
  static constexpr char kName[] = "sgd";
  static constexpr int kSlots = 0;
  static void Apply(const float* c, float gradient, float& weight, float&, float&) { weight -= c[0] * gradient; }
};

struct Momentum {
  static constexpr char kName[] = "momentum";
  static constexpr int kSlots = 1;
  static void Apply(const float* c, float gradient, float& weight, float& velocity, float&) {
    velocity = c[0] * velocity + gradient;
    weight -= c[1] * velocity + c[2] * gradient;
  }
};

struct Adagrad {
  static constexpr char kName[] = "adagrad";
  static constexpr int kSlots = 1;
  static void Apply(const float* c, float gradient, float& weight, float& squares, float&) {
    squares += gradient * gradient;
    weight -= c[0] * gradient / (std::sqrt(squares) + c[1]);
  }
};

// Its state is one number for the row, which gives the rate of a plain descent.
struct RowWiseAdagrad {
  static constexpr char kName[] = "row_wise_adagrad";
  static constexpr int kSlots = -1;
  static float Rate(const float* c, float mean_square, float& squares) {
    squares += mean_square;
    return c[0] / (std::sqrt(squares) + c[1]);
  }
};

struct Adam {
  static constexpr char kName[] = "adam";
  static constexpr int kSlots = 2;
  static void Apply(const float* c, float gradient, float& weight, float& mean, float& variance) {
    mean += c[0] * (gradient - mean);
    variance += c[1] * (gradient * gradient - variance);
    weight -= c[2] * mean / (std::sqrt(variance * c[3]) + c[4]) + c[5] * weight;
  }
};

struct Ftrl {
  static constexpr char kName[] = "ftrl";
  static constexpr int kSlots = 2;
  static void Apply(const float* c, float gradient, float& weight, float& linear, float& squares) {
    const float old_root = std::sqrt(squares);
    squares += gradient * gradient;
    const float root = std::sqrt(squares);
    linear = linear + c[0] * gradient - (root - old_root) * weight;
    weight = (std::min(std::max(linear, -c[1]), c[1]) - linear) / (c[2] + root);
  }
};

using Rules = std::tuple<Sgd, Momentum, Adagrad, RowWiseAdagrad, Adam, Ftrl>;

// Calls visit(number, rule) for each rule.
template <typename Visit>
void ForEachRule(Visit visit) {
  int number = 0;
  std::apply([&](auto... rules) { (visit(number++, rules), ...); }, Rules{});
}

}  // namespace slotgraph
