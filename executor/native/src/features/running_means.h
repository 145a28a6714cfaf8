// Ordered target statistics. The reference implementation is data/events/running_means.py.
#pragma once

#include <cstddef>
#include <cstdint>

namespace slotgraph {

struct KeySums {
  double weight, total;
};

// `first_item(example)` says where an example's keys start. `seen` gets a mean and a share for each example.
template <typename FirstItem>
void FoldMeans(KeySums* sums, const int64_t* rows, FirstItem first_item, size_t examples, const double* values,
               const double* weights, const bool* is_first, double prior, float* seen) {
  constexpr size_t kAhead = 16;
  const size_t items = first_item(examples);
  for (size_t at = 0, added = 0; at <= examples; ++at) {
    for (; (at == examples || is_first[at]) && added < at; ++added) {
      for (size_t item = first_item(added); item < first_item(added + 1); ++item) {
        sums[rows[item]].weight += weights[added];
        sums[rows[item]].total += weights[added] * values[added];
      }
    }
    if (at == examples) break;
    const size_t start = first_item(at), stop = first_item(at + 1);
    double mean = 0, share = 0;
    for (size_t item = start; item < stop; ++item) {
      if (item + kAhead < items) __builtin_prefetch(sums + rows[item + kAhead]);
      const double own = 1 / (sums[rows[item]].weight + prior);
      mean += sums[rows[item]].total * own, share += own;
    }
    if (stop - start > 1) mean /= stop - start, share /= stop - start;
    seen[2 * at] = mean, seen[2 * at + 1] = share;
  }
}

}  // namespace slotgraph
