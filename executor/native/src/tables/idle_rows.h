// Leaves rows with zero gradients out of an update. Under a hinge loss or a mask, most rows are like that.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "tables/row_sums.h"

namespace slotgraph {

// Returns whether the bag's cotangent is all zeros. If it isn't, its first value nearly always shows that.
inline bool IsIdle(const Lookup& lookup, int64_t bag) {
  for (const auto& part : lookup.parts) {
    const float* values = part.vectors + bag * part.width;
    if (*values != 0) return false;
    int32_t others = 0;
    for (int64_t at = 0; at < part.width; ++at) others |= values[at] != 0;
    if (others) return false;
  }
  return true;
}

// Returns whether a sample finds enough idle bags to make up for numbering the rows again.
inline bool AreOftenIdle(const std::vector<Lookup>& lookups) {
  constexpr int64_t kSamples = 32;
  int64_t idle = 0, ids = 0;
  for (const Lookup& lookup : lookups) {
    for (int64_t sample = 0; sample < kSamples && lookup.bag_count; ++sample) {
      const int64_t bag = SamplePlace(sample, lookup.bag_count);
      const int64_t own = lookup.bags.offsets[bag + 1] - lookup.bags.offsets[bag];
      ids += own;
      idle += IsIdle(lookup, bag) ? own : 0;
    }
  }
  return 3 * idle > ids;
}

// Empties the lookups' idle bags, and lists the rows that they still read. Each row's terms keep their order.
class ActiveRows {
 public:
  // Points the lookups at their new bags, and returns the rows that the new positions refer to.
  const std::vector<int32_t>& Keep(std::vector<Lookup>& lookups, const int32_t* rows, int64_t count) {
    rows_.clear();
    places_.assign(count, -1);
    bags_.resize(std::max(bags_.size(), lookups.size()));
    for (size_t at = 0; at < lookups.size(); ++at) lookups[at].bags = Fill(bags_[at], lookups[at], rows, count);
    return rows_;
  }

 private:
  struct OwnBags {
    std::vector<int32_t> positions, offsets;
    std::vector<float> weights;
  };

  Bags Fill(OwnBags& own, const Lookup& lookup, const int32_t* rows, int64_t count) {
    const Bags bags = lookup.bags;
    own.positions.clear(), own.weights.clear(), own.offsets.assign(1, 0);
    for (int64_t bag = 0; bag < lookup.bag_count; ++bag) {
      const int64_t until = bags.offsets[bag + 1];
      for (int64_t id = IsIdle(lookup, bag) ? until : bags.offsets[bag]; id < until; ++id) {
        const int32_t position = bags.rows[id];
        if (position >= count) continue;
        if (places_[position] < 0) places_[position] = rows_.size(), rows_.push_back(rows[position]);
        own.positions.push_back(places_[position]);
        if (bags.weights) own.weights.push_back(bags.weights[id]);
      }
      own.offsets.push_back(own.positions.size());
    }
    return {own.positions.data(), own.offsets.data(), bags.weights ? own.weights.data() : nullptr};
  }

  std::vector<int32_t> rows_, places_;
  std::vector<OwnBags> bags_;
};

}  // namespace slotgraph
