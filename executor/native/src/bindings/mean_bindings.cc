// The inner loop of the search for target means. Reference: slotgraph/jobs/features/target_search.py.
#include <vector>

#include "bindings/arrays.h"

namespace slotgraph::tables {
namespace {

// Computes each example's leave-one-out mean among the examples with its pair of ids, shrunk towards 0 by `prior`.
void LeftOutMeans(Array<const int64_t> first, Array<const int64_t> second, uint64_t multiplier, int bits,
                  Array<const double> values, double prior, Array<double> means) {
  struct Cell { double sum, count; };
  std::vector<Cell> cells(size_t{1} << bits);
  const auto cell = [&, mask = cells.size() - 1](size_t at) -> Cell& {
    return cells[(first.data()[at] * multiplier + second.data()[at]) & mask];
  };
  const size_t count = values.size();
  for (size_t at = 0; at < count; ++at) {
    Cell& own = cell(at);
    own.sum += values.data()[at], ++own.count;
  }
  for (size_t at = 0; at < count; ++at) {
    const Cell own = cell(at);
    means.data()[at] = (own.sum - values.data()[at]) / (own.count + (prior - 1));
  }
}

}  // namespace
}  // namespace slotgraph::tables

void BindMeans(nb::module_& module) {
  module.def("left_out_means", &slotgraph::tables::LeftOutMeans, nb::arg("first"), nb::arg("second"),
             nb::arg("multiplier"), nb::arg("bits"), nb::arg("values"), nb::arg("prior"), nb::arg("means").noconvert());
}
