// Bindings that pack columns into records, and unpack them. Reference: executor/data/records.py.
#include <algorithm>
#include <utility>

#include "bindings/arrays.h"
#include "bindings/numpy_arrays.h"
#include "features/records.h"

namespace slotgraph {
namespace {

using tables::ReleasedFor;
// The fields of executor/data/records.py's FieldStorage.
using StoredFields = std::tuple<uint32_t, bool, uint8_t, size_t, size_t>;
using Stack = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

class Records {
 public:
  explicit Records(const std::vector<StoredFields>& stored) {
    for (const auto& [item_bytes, ragged, halvings, stack, place] : stored) {
      if (halvings > 3 || (halvings && item_bytes % (8 >> halvings))) throw nb::value_error("a narrow field holds whole ids");
      fields_.push_back({item_bytes, ragged, halvings});
      places_.emplace_back(stack, place);
      has_ragged_ |= ragged;
    }
  }

  // Packs columns into records. Their items must already be in the form in which they are stored.
  nb::tuple PackColumns(const std::vector<std::tuple<Vector<uint8_t>, Vector<int64_t>>>& given, size_t rows) const {
    if (given.size() != fields_.size()) throw nb::value_error("there is not one column for each field");
    std::vector<uint8_t> bytes;
    std::vector<int64_t> offsets(rows + 1);
    {
      nb::gil_scoped_release released;
      std::vector<ColumnView> columns;
      size_t room = 0;
      for (size_t f = 0; f < fields_.size(); ++f) {
        const auto& [items, at] = given[f];
        const bool ragged = fields_[f].ragged;
        const bool rises = !ragged || (at.size() == rows + 1 && at(0) == 0 && std::is_sorted(at.data(), at.data() + rows + 1));
        if (!rises || items.size() != (ragged ? at(rows) : rows) * fields_[f].item_bytes) {
          throw std::invalid_argument("a column's size disagrees with its offsets");
        }
        columns.push_back({items.data(), ragged ? at.data() : nullptr});
        room += items.size() + ragged * rows * kMaxCountBytes;
      }
      bytes.resize(room);
      (has_ragged_ ? Pack : PackFixed)(fields_, columns, rows, bytes.data(), offsets.data());
      bytes.resize(offsets.back());
    }
    return nb::make_tuple(ToNumpy(std::move(bytes)), ToNumpy(std::move(offsets)));
  }

  // Unpacks records. Fixed fields go into the stacks, and ragged ones are returned as views of two arrays that
  // `empty(size, dtype)` allocates.
  nb::list Unpack(Vector<uint8_t> bytes, Vector<int64_t> starts, const std::vector<Stack>& stacks, nb::callable empty) const {
    const Selection records{bytes.data(), bytes.size(), starts.data(), starts.size()};
    std::vector<uint8_t*> columns(fields_.size());
    for (size_t f = 0; f < fields_.size(); ++f) {
      if (fields_[f].ragged) continue;
      const Stack& stack = stacks.at(places_[f].first);
      if (places_[f].second >= stack.shape(0) || stack.shape(1) < records.rows * fields_[f].column_bytes()) {
        throw nb::value_error("a stack is too small");
      }
      columns[f] = stack.data() + places_[f].second * stack.shape(1);
    }
    nb::list ragged = has_ragged_ ? RoomForRagged(records, empty, &columns) : nb::list();
    const ReleasedFor released(records.rows * fields_.size());
    has_ragged_ ? FillColumns(fields_, records, columns) : FillFixedColumns(fields_, records, columns);
    return ragged;
  }

 private:
  nb::list RoomForRagged(const Selection& records, nb::callable empty, std::vector<uint8_t*>* columns) const {
    // An odd number of cache lines for each column keeps them from all falling into the same cache sets.
    const auto padded = [](size_t size) { return ((size + 63) / 64 | 1) * 64; };
    uint8_t* data;
    const auto allocate = [&](size_t size) {
      nb::object array = empty(size, "uint8");
      data = nb::cast<nb::ndarray<uint8_t>>(array).data();
      return array;
    };
    size_t offset_bytes = (records.rows + 1) * sizeof(int64_t), total = 0;
    std::vector<size_t> offsets_at, items_at, sizes;
    for (const Field& field : fields_) offsets_at.push_back(std::exchange(total, total + field.ragged * padded(offset_bytes)));
    nb::object all_offsets = allocate(std::exchange(total, 0));
    {
      const ReleasedFor released(records.rows * fields_.size());
      std::vector<int64_t*> offsets;
      for (size_t f = 0; f < fields_.size(); ++f) {
        offsets.push_back(fields_[f].ragged ? reinterpret_cast<int64_t*>(data + offsets_at[f]) : nullptr);
      }
      sizes = MeasureColumns(fields_, records, offsets);
    }
    for (size_t f = 0; f < fields_.size(); ++f) items_at.push_back(std::exchange(total, total + fields_[f].ragged * padded(sizes[f])));
    nb::object all_items = allocate(total);
    nb::list ragged;
    for (size_t f = 0; f < fields_.size(); ++f) {
      if (!fields_[f].ragged) continue;
      (*columns)[f] = data + items_at[f];
      nb::object items = all_items[nb::slice(items_at[f], items_at[f] + sizes[f])];
      nb::object offsets = all_offsets[nb::slice(offsets_at[f], offsets_at[f] + offset_bytes)];
      ragged.append(nb::make_tuple(items, offsets.attr("view")("int64")));
    }
    return ragged;
  }

  std::vector<Field> fields_;
  std::vector<std::pair<size_t, size_t>> places_;  // of each fixed field: its stack, and its row there
  bool has_ragged_ = false;
};

// Concatenates ranges of bytes. Range i is read at `starts[i]`, and written from `offsets[i]` to `offsets[i + 1]`.
void CopyRanges(nb::ndarray<uint8_t, nb::c_contig> to, Vector<int64_t> offsets, Vector<uint8_t> from, Vector<int64_t> starts) {
  const ReleasedFor released(to.size());
  for (size_t at = 0; at < starts.size(); ++at) {
    const uint8_t* later = from.data() + starts(std::min(at + 8, starts.size() - 1));
    for (int line = 0; line < 3; ++line) __builtin_prefetch(later + 64 * line);
    std::copy_n(from.data() + starts(at), offsets(at + 1) - offsets(at), to.data() + offsets(at));
  }
}

}  // namespace
}  // namespace slotgraph

void BindRecords(nb::module_& module) {
  using namespace slotgraph;
  module.def("copy_ranges", &CopyRanges, nb::arg("to").noconvert(), nb::arg("offsets"), nb::arg("from"), nb::arg("starts"));
  nb::class_<Records>(module, "Records")
      .def(nb::init<const std::vector<StoredFields>&>())
      .def("pack", &Records::PackColumns)
      .def("unpack", &Records::Unpack, nb::arg("bytes"), nb::arg("starts"), nb::arg("stacks").noconvert(), nb::arg("empty"));
}
