// The Python binding of the ordered target statistics.
#include <algorithm>

#include "bindings/arrays.h"
#include "features/running_means.h"

namespace slotgraph::tables {
namespace {

void Fold(Array<double> sums, Array<const int64_t> rows, Array<const int64_t> offsets, Array<const double> values,
          Array<const double> weights, Array<const bool> is_first, double prior, Array<float> seen) {
  const size_t examples = values.size(), table_rows = sums.size() / 2;
  const int64_t *starts = offsets.data(), *keys = rows.data();
  const bool is_list = offsets.size();
  bool fits = weights.size() == examples && is_first.size() == examples && seen.size() == 2 * examples;
  fits &= is_list ? offsets.size() == examples + 1 && starts[0] >= 0 && std::is_sorted(starts, starts + examples + 1) &&
                        static_cast<size_t>(starts[examples]) <= rows.size()
                  : rows.size() == examples;
  uint64_t largest = 0;
  for (size_t at = 0, count = rows.size(); at < count; ++at) largest = std::max<uint64_t>(largest, keys[at]);
  if (!fits || largest >= table_rows) throw nb::value_error("the keys do not fit the examples, or their table");
  const ReleasedFor released(rows.size());
  const auto run = [&](auto first_item) {
    FoldMeans(reinterpret_cast<KeySums*>(sums.data()), keys, first_item, examples, values.data(), weights.data(),
              is_first.data(), prior, seen.data());
  };
  is_list ? run([=](size_t at) -> size_t { return starts[at]; }) : run([](size_t at) { return at; });
}

}  // namespace
}  // namespace slotgraph::tables

void BindMeans(nb::module_& module) {
  module.def("fold_means", &slotgraph::tables::Fold, nb::arg("sums").noconvert(), nb::arg("rows"), nb::arg("offsets"),
             nb::arg("values"), nb::arg("weights"), nb::arg("is_first"), nb::arg("prior"), nb::arg("seen").noconvert());
}
