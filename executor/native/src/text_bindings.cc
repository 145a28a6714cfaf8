// The feed's natives, as Python sees them. Every loop runs without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "id_map.h"
#include "records.h"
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

nb::tuple WithLines(nb::handle parsed, Lines&& lines) {
  return nb::make_tuple(parsed, ToNumpy(std::move(lines.good)), ToNumpy(std::move(lines.bad)));
}

// Room for the worst case, of which only the pages that are written take memory.
struct Buffer {
  std::unique_ptr<uint8_t[]> bytes;
  size_t size;
};

// A few are kept for reuse, since fresh pages cost as much as the parsing. The GIL guards them.
constexpr size_t kSpareBuffers = 32, kBufferBytes = size_t{6} << 20;
std::vector<std::unique_ptr<Buffer>> spare_buffers;

std::unique_ptr<Buffer> TakeBuffer(size_t size) {
  spare_buffers.reserve(kSpareBuffers);
  if (size >= kBufferBytes / 4) size = std::max(size, kBufferBytes);
  if (size != kBufferBytes || spare_buffers.empty()) {
    return std::unique_ptr<Buffer>(new Buffer{std::unique_ptr<uint8_t[]>(new uint8_t[size]), size});
  }
  std::unique_ptr<Buffer> buffer = std::move(spare_buffers.back());
  spare_buffers.pop_back();
  return buffer;
}

void GiveBuffer(void* pointer) noexcept {
  std::unique_ptr<Buffer> buffer(static_cast<Buffer*>(pointer));
  if (buffer->size == kBufferBytes && spare_buffers.size() < kSpareBuffers)
    spare_buffers.push_back(std::move(buffer));
}

size_t CountLines(nb::bytes data) {
  std::string_view text(data.c_str(), data.size());
  nb::gil_scoped_release released;
  size_t count = 0;
  for (size_t at = 0; (at = text.find('\n', at)) != std::string_view::npos; ++at) ++count;
  return count;
}

nb::tuple MultiSlot(Vector<uint8_t> data, const std::vector<std::tuple<int, size_t, bool>>& declared,
                    size_t max_values, size_t max_bad_lines) {
  std::string_view text(reinterpret_cast<const char*>(data.data()), data.size());
  std::vector<Slot> slots;
  for (auto [kind, width, ragged] : declared) {
    if (width == 0) throw nb::value_error("a slot's width is at least 1");
    slots.push_back({static_cast<Kind>(kind), width, ragged});
  }
  Lines lines;
  std::vector<int64_t> offsets, first_negative, first_huge;
  std::unique_ptr<Buffer> buffer = TakeBuffer(MaxRecordBytes(text.size()));
  uint8_t* out = buffer->bytes.get();
  {
    nb::gil_scoped_release released;
    lines = ParseMultiSlot(text, slots, {max_values, 0, max_bad_lines}, out, offsets);
  }
  nb::capsule owner(buffer.release(), GiveBuffer);
  nb::object bytes =
      nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(out, {static_cast<size_t>(offsets.back())}, owner).cast();
  for (const Slot& slot : slots) {
    first_negative.push_back(slot.first_negative);
    first_huge.push_back(slot.first_huge);
  }
  return WithLines(nb::make_tuple(bytes, ToNumpy(std::move(offsets)), ToNumpy(std::move(first_negative)),
                                  ToNumpy(std::move(first_huge))),
                   std::move(lines));
}

std::vector<Field> Fields(const std::vector<std::tuple<uint32_t, bool>>& given) {
  std::vector<Field> fields;
  for (auto [item_bytes, ragged] : given) fields.push_back({item_bytes, ragged});
  return fields;
}

nb::tuple PackRecords(const std::vector<std::tuple<uint32_t, bool>>& layout,
                      const std::vector<std::tuple<Vector<uint8_t>, Vector<int64_t>>>& given, size_t rows) {
  std::vector<Field> fields = Fields(layout);
  if (given.size() != fields.size()) throw nb::value_error("there is not one column for each field");
  std::vector<uint8_t> bytes;
  std::vector<int64_t> offsets(rows + 1);
  {
    nb::gil_scoped_release released;
    std::vector<ColumnView> columns;
    size_t room = 0;
    for (size_t f = 0; f < fields.size(); ++f) {
      const auto& [items, at] = given[f];
      bool ragged = fields[f].ragged;
      bool rises =
          !ragged || (at.size() == rows + 1 && at(0) == 0 && std::is_sorted(at.data(), at.data() + rows + 1));
      if (!rises || items.size() != (ragged ? at(rows) : rows) * fields[f].item_bytes) {
        throw std::invalid_argument("a column's size disagrees with its offsets");
      }
      columns.push_back({items.data(), ragged ? at.data() : nullptr});
      room += items.size() + ragged * rows * kMaxCountBytes;
    }
    bytes.resize(room);
    Pack(fields, columns, rows, bytes.data(), offsets.data());
    bytes.resize(offsets.back());
  }
  return nb::make_tuple(ToNumpy(std::move(bytes)), ToNumpy(std::move(offsets)));
}

// Columns as views of two arrays from `empty(size, dtype)`.
nb::list UnpackRecords(const std::vector<std::tuple<uint32_t, bool>>& layout, Vector<uint8_t> bytes,
                       Vector<int64_t> starts, nb::callable empty) {
  std::vector<Field> fields = Fields(layout);
  Selection records{bytes.data(), bytes.size(), starts.data(), starts.size()};
  // An odd number of cache lines for each column keeps them from all falling into the same cache sets.
  auto padded = [](size_t size) { return ((size + 63) / 64 | 1) * 64; };
  auto allocate = [&](size_t size, uint8_t** data) {
    nb::object array = empty(size, "uint8");
    *data = nb::cast<nb::ndarray<uint8_t>>(array).data();
    return array;
  };
  size_t offset_bytes = (records.rows + 1) * sizeof(int64_t), total = 0;
  std::vector<size_t> offsets_at, items_at, sizes;
  for (const Field& field : fields)
    offsets_at.push_back(std::exchange(total, total + field.ragged * padded(offset_bytes)));
  uint8_t* data;
  nb::object all_offsets = allocate(std::exchange(total, 0), &data);
  {
    nb::gil_scoped_release released;
    std::vector<int64_t*> offsets;
    for (size_t f = 0; f < fields.size(); ++f) {
      offsets.push_back(fields[f].ragged ? reinterpret_cast<int64_t*>(data + offsets_at[f]) : nullptr);
    }
    sizes = MeasureColumns(fields, records, offsets);
  }
  for (size_t size : sizes) items_at.push_back(std::exchange(total, total + padded(size)));
  nb::object all_items = allocate(total, &data);
  {
    nb::gil_scoped_release released;
    std::vector<uint8_t*> columns;
    for (size_t at : items_at) columns.push_back(data + at);
    FillColumns(fields, records, columns);
  }
  nb::list columns;
  for (size_t f = 0; f < fields.size(); ++f) {
    nb::object items = all_items[nb::slice(items_at[f], items_at[f] + sizes[f])];
    nb::object offsets =
        all_offsets[nb::slice(offsets_at[f], offsets_at[f] + fields[f].ragged * offset_bytes)];
    columns.append(nb::make_tuple(items, offsets.attr("view")("int64")));
  }
  return columns;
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
    columns.append(nb::make_tuple(nb::bytes(slot.tag.data(), slot.tag.size()),
                                  ToNumpy(std::move(slot.values)), ToNumpy(std::move(slot.weights)),
                                  ToNumpy(std::move(slot.offsets))));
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
           [](SharedIdMap& self) {
             return ToNumpy(self.With<std::shared_lock>([&] { return self.map.keys(); }));
           })
      .def("__len__", [](SharedIdMap& self) {
        return self.With<std::shared_lock>([&] { return self.map.keys().size(); });
      });
}

}  // namespace
}  // namespace slotgraph

void BindText(nb::module_& module) {
  using namespace slotgraph;
  module.def("count_lines", &CountLines);
  module.def("parse_multislot", &MultiSlot);
  module.def("pack_records", &PackRecords);
  module.def("unpack_records", &UnpackRecords);
  module.def("parse_tagged", &TaggedLines);
  module.def("cell_keys", &ReadCells<uint64_t, CellKey>);
  module.def("cell_numbers", &ReadCells<double, CellNumber>);
  BindIdMap(module);
}
