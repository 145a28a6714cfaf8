// The feed's natives, as Python sees them. Every loop runs without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <mutex>
#include <shared_mutex>

#include "id_map.h"
#include "text_lines.h"
#include "text_tokens.h"

namespace nb = nanobind;

namespace slotgraph {
namespace {

template <typename T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <typename T>
nb::object ToNumpy(std::vector<T>&& values) {
  auto held = std::make_unique<std::vector<T>>(std::move(values));
  held->reserve(1);  // an array without an address would not be exported
  nb::capsule owner(held.get(), [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  std::vector<T>* data = held.release();
  return nb::ndarray<nb::numpy, T, nb::ndim<1>>(data->data(), {data->size()}, owner).cast();
}

nb::object ToNumpy(Strings&& strings) {
  return nb::make_tuple(ToNumpy(std::move(strings.bytes)), ToNumpy(std::move(strings.offsets)));
}

nb::tuple WithLines(const nb::list& columns, Lines&& lines) {
  return nb::make_tuple(columns, ToNumpy(std::move(lines.good)), ToNumpy(std::move(lines.bad)));
}

nb::tuple MultiSlot(nb::bytes data, const std::vector<std::tuple<int, size_t, bool>>& declared,
                    size_t max_values, size_t max_bad_lines) {
  std::vector<Slot> slots;
  for (auto [kind, width, ragged] : declared) {
    if (width == 0) throw nb::value_error("a slot's width is at least 1");
    slots.push_back({static_cast<Kind>(kind), width, ragged});
  }
  std::string_view text(data.c_str(), data.size());
  Lines lines;
  {
    nb::gil_scoped_release released;
    lines = ParseMultiSlot(text, slots, {max_values, 0, max_bad_lines});
  }
  nb::list columns;
  for (Slot& slot : slots) {
    nb::object values = slot.kind == Kind::kText    ? ToNumpy(std::move(slot.texts))
                        : slot.kind == Kind::kFloat ? ToNumpy(std::move(slot.reals))
                                                    : ToNumpy(std::move(slot.wholes));
    columns.append(nb::make_tuple(values, ToNumpy(std::move(slot.offsets)), slot.first_negative, slot.first_huge));
  }
  return WithLines(columns, std::move(lines));
}

nb::tuple TaggedLines(nb::bytes data, int layout, size_t max_values, size_t max_tags, size_t max_bad_lines) {
  std::string_view text(data.c_str(), data.size());
  std::vector<Tagged> slots;
  Lines lines;
  {
    nb::gil_scoped_release released;
    lines = ParseTagged(text, static_cast<Layout>(layout), slots, {max_values, max_tags, max_bad_lines});
  }
  nb::list columns;
  for (Tagged& slot : slots) {
    columns.append(nb::make_tuple(nb::bytes(slot.tag.data(), slot.tag.size()), ToNumpy(std::move(slot.values)),
                                  ToNumpy(std::move(slot.weights)), ToNumpy(std::move(slot.offsets))));
  }
  return WithLines(columns, std::move(lines));
}

template <typename T, Status (*Read)(std::string_view, T*)>
nb::tuple ReadCells(Vector<uint8_t> bytes, Vector<int64_t> offsets) {
  if (offsets.size() == 0) throw nb::value_error("there are no offsets");
  std::vector<T> values(offsets.size() - 1);
  std::vector<uint8_t> statuses(values.size());
  {
    nb::gil_scoped_release released;
    const char* text = reinterpret_cast<const char*>(bytes.data());
    const int64_t* at = offsets.data();
    for (size_t i = 0; i < values.size(); ++i) {
      if (at[i] < 0 || at[i] > at[i + 1] || static_cast<size_t>(at[i + 1]) > bytes.size()) {
        throw std::invalid_argument("an offset lies outside the bytes");
      }
      statuses[i] = Read({text + at[i], static_cast<size_t>(at[i + 1] - at[i])}, &values[i]);
    }
  }
  return nb::make_tuple(ToNumpy(std::move(values)), ToNumpy(std::move(statuses)));
}

// Without the GIL, a lock of its own keeps an insert away from other threads' lookups.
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

void BindIdMap(nb::module_& module) {
  nb::class_<SharedIdMap>(module, "IdMap")
      .def(nb::init<>())
      .def("find",
           [](SharedIdMap& self, Vector<uint64_t> keys) {
             std::vector<int64_t> rows(keys.size());
             self.With<std::shared_lock>([&] { self.map.Find(keys.data(), rows.size(), rows.data()); });
             return ToNumpy(std::move(rows));
           })
      .def("insert",
           [](SharedIdMap& self, Vector<uint64_t> keys) {
             std::vector<int64_t> rows(keys.size());
             self.With<std::unique_lock>([&] { self.map.Insert(keys.data(), rows.size(), rows.data()); });
             return ToNumpy(std::move(rows));
           })
      .def("keys",
           [](SharedIdMap& self) { return ToNumpy(self.With<std::shared_lock>([&] { return self.map.keys(); })); })
      .def("__len__",
           [](SharedIdMap& self) { return self.With<std::shared_lock>([&] { return self.map.keys().size(); }); });
}

}  // namespace
}  // namespace slotgraph

void BindText(nb::module_& module) {
  using namespace slotgraph;
  module.def("parse_multislot", &MultiSlot);
  module.def("parse_tagged", &TaggedLines);
  module.def("cell_keys", &ReadCells<uint64_t, CellKey>);
  module.def("cell_numbers", &ReadCells<double, CellNumber>);
  BindIdMap(module);
}
