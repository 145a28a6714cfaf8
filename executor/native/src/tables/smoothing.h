// Lazy decay and averaging, as in graph/smoothing.py: a row catches up on the steps since its stamp.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

namespace slotgraph {

constexpr int32_t kFirstStamp = 0x3F800000;

inline int64_t StepsSince(const float* stamp, int32_t now) {
  int32_t bits;
  std::memcpy(&bits, stamp, sizeof bits);
  return std::max(int64_t{now} - (int64_t{bits} - kFirstStamp), int64_t{0});
}

inline void Stamp(float* stamp, int32_t now) {
  const int32_t bits = now + kFirstStamp;
  std::memcpy(stamp, &bits, sizeof bits);
}

// The effect of some steps: the factors on the weight and on the average, and the weight's share in the new average.
struct Factors {
  float weight, average, share;
};

// Gives the Factors for any number of steps. Most rows were touched lately, so those for short waits are precomputed.
class Smoothing {
 public:
  Smoothing(double momentum, double decay) : momentum_(momentum), decay_(decay) {
    for (int64_t steps = 0; steps < kListed; ++steps) listed_[steps] = Computed(steps);
  }

  Factors After(int64_t steps) const { return steps < kListed ? listed_[steps] : Computed(steps); }

  static std::shared_ptr<const Smoothing> Of(double momentum, double decay) {
    thread_local std::vector<std::shared_ptr<const Smoothing>> recent;
    for (const auto& each : recent) {
      if (each->momentum_ == momentum && each->decay_ == decay) return each;
    }
    if (recent.size() == 8) recent.erase(recent.begin());
    return recent.emplace_back(std::make_shared<const Smoothing>(momentum, decay));
  }

 private:
  static constexpr int64_t kListed = 1 << 13;

  Factors Computed(double steps) const {
    const double log_kept = std::log1p(-decay_);
    const float weight = std::exp(steps * log_kept);
    if (!momentum_) return {weight, 0, 0};
    const double log_momentum = std::log(momentum_), ratio = -std::abs(log_momentum - log_kept);
    const double terms = ratio ? std::expm1(steps * ratio) / std::expm1(ratio) : steps;
    const double share = (1 - momentum_) * std::exp((steps - 1) * std::max(log_momentum, log_kept)) * terms;
    return {weight, static_cast<float>(std::exp(steps * log_momentum)), static_cast<float>(share)};
  }

  double momentum_, decay_;
  Factors listed_[kListed];
};

}  // namespace slotgraph
