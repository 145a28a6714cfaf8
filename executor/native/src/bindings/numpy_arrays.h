// What the feed's bindings share: flat NumPy arrays, and the id map as Python holds it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "base/id_map.h"

namespace nb = nanobind;

namespace slotgraph {

template <typename T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Returns a NumPy array of `Item`s that takes over the vector's memory.
template <typename T, typename Item = T>
nb::object ToNumpy(std::vector<T>&& values) {
  auto held = std::make_unique<std::vector<T>>(std::move(values));
  held->reserve(1);  // an array without an address would not be exported
  nb::capsule owner(held.get(), [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  std::vector<T>* data = held.release();
  return nb::ndarray<nb::numpy, Item, nb::ndim<1>>(data->data(), {data->size() * sizeof(T) / sizeof(Item)}, owner).cast();
}

// An IdMap that threads share. It is used without the GIL, so its own lock keeps inserts apart from lookups.
struct SharedIdMap {
  IdMap map;
  std::shared_mutex mutex;

  template <template <typename> class Lock, typename Use>
  auto With(Use use) {
    nb::gil_scoped_release released;
    Lock<std::shared_mutex> lock(mutex);
    return use();
  }
};

}  // namespace slotgraph
