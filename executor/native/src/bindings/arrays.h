// The NumPy array types that the table bindings take, and a guard that releases the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "tables/bags.h"

namespace nb = nanobind;

namespace slotgraph::tables {

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

// The fields of executor/tables/keys.py's Keys.
using KeyFields = std::tuple<Array<int32_t>, Array<uint64_t>, Array<float>, Array<float>>;

inline Keys KeysOf(const KeyFields& fields) {
  const auto& [slices, ids, shows, clicks] = fields;
  return {slices.data(), ids.data(), shows.data(), clicks.data()};
}

// Releases the GIL only for large inputs, since releasing and retaking it costs more than a small batch's ids do.
class ReleasedFor {
 public:
  explicit ReleasedFor(int64_t ids) {
    if (ids > 8192) release_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> release_;
};

}  // namespace slotgraph::tables
