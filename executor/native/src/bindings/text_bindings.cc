// Bindings for the text parsers, the id map and the printing of scores. Every loop runs without the GIL.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <memory>
#include <utility>

#include "bindings/numpy_arrays.h"
#include "features/cell_sources.h"
#include "text/score_text.h"
#include "text/text_lines.h"
#include "text/text_tokens.h"

namespace slotgraph {
namespace {

using slotgraph::ToNumpy;

nb::object ToNumpy(Strings&& strings) {
  return nb::make_tuple(ToNumpy(std::move(strings.bytes)), ToNumpy(std::move(strings.offsets)));
}

nb::tuple WithLines(nb::handle parsed, Lines&& lines) {
  return nb::make_tuple(parsed, ToNumpy(std::move(lines.good)), ToNumpy(std::move(lines.bad)));
}

// An output buffer that is sized for the worst case. Only the pages that are written take memory.
struct Buffer {
  std::unique_ptr<uint8_t[]> bytes;
  size_t size;
};

// A few buffers are kept for reuse, since fresh pages cost as much as the parsing. The GIL guards them.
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

size_t CountLinesOf(nb::bytes data) {
  const std::string_view text(data.c_str(), data.size());
  nb::gil_scoped_release released;
  return CountLines(text);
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

nb::bytes PrintScores(nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu> scores) {
  std::string text;
  {
    nb::gil_scoped_release released;
    text = ScoreLines(scores.data(), scores.shape(0), scores.shape(1));
  }
  return nb::bytes(text.data(), text.size());
}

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
  module.def("count_lines", &CountLinesOf);
  module.def("parse_multislot", &MultiSlot);
  module.def("print_scores", &PrintScores);
  module.def("parse_tagged", &TaggedLines);
  module.def("cell_keys", &ReadCells<uint64_t, CellKey>);
  module.def("written_keys", &ReadCells<uint64_t, WrittenKey>);
  module.def("cell_numbers", &ReadCells<double, CellNumber>);
  BindIdMap(module);
}
