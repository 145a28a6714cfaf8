// Bindings that check a scoring request's columns and gather its embeddings. Reference: executor/serving/gathering.py.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "scoring/gather.h"

namespace nb = nanobind;

namespace slotgraph {
namespace {

template <typename... Traits>
using Array = nb::ndarray<Traits..., nb::c_contig, nb::device::cpu>;

// The fields of executor/serving/gathering.py's Input, Read and Copy, and of executor/export/tables.py's TableLayer.
using InputFields = std::tuple<nb::str, nb::str, std::vector<int64_t>, int, std::vector<int>, uint64_t, int>;
using LayerFields = std::tuple<Array<nb::ro>, std::optional<Array<const float>>, std::optional<Array<const uint64_t>>>;
using ReadFields =
    std::tuple<int, int, int, std::optional<uint64_t>, uint64_t, int, int64_t, std::vector<LayerFields>>;
using Copy = std::tuple<int, int, int64_t>;

struct Gatherer {
  Gatherer(std::vector<InputFields> inputs, std::vector<ReadFields> fields, std::vector<Copy> copies,
           std::vector<int> segmented, nb::object ragged)
      : inputs(std::move(inputs)), fields(std::move(fields)), copies(copies), segmented(segmented), ragged(ragged) {
    for (const auto& [ids, weights, pooling, padding, last_id, matrix, column, stored] : this->fields) {
      const auto& values = std::get<0>(stored.at(0));
      reads.push_back({ids, weights, static_cast<Pooling>(pooling), padding, last_id,
                       static_cast<int64_t>(values.shape(1)), static_cast<int64_t>(values.itemsize()), matrix, column});
      for (const auto& [rows, scales, keys] : stored) {
        reads.back().layers.push_back({static_cast<const char*>(rows.data()), scales ? scales->data() : nullptr,
                                       keys ? keys->data() : nullptr, rows.shape(0)});
      }
    }
  }

  std::vector<InputFields> inputs;
  std::vector<ReadFields> fields;  // keeps the tables alive
  std::vector<Read> reads;
  std::vector<Copy> copies;
  std::vector<int> segmented;  // one input for each sequence whose offsets and owners the device needs
  nb::object ragged;           // the class of variable-length columns
  nb::str values{"values"}, offsets{"offsets"};
};

struct Workspace {
  Workspace(std::vector<Array<float>> arrays, Array<int32_t> offsets, Array<int32_t> owners)
      : arrays(arrays), offsets(offsets), owners(owners) {
    for (auto& array : arrays) matrices.push_back({array.data(), static_cast<int64_t>(array.size() / array.shape(0))});
  }

  std::vector<Array<float>> arrays;  // keeps them alive
  std::vector<Matrix> matrices;
  Array<int32_t> offsets, owners;
};

class Request {
 public:
  explicit Request(const Gatherer& gatherer) : gatherer_(gatherer) {
    views_.reserve(2 * gatherer.inputs.size());  // so that they never move
    columns_.reserve(gatherer.inputs.size());
  }
  Request(const Request&) = delete;
  ~Request() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  // Adds a column to the request. Returns false unless it is exactly as the input was declared.
  bool Add(nb::handle column, const InputFields& input) {
    const auto& [name, dtype, item_shape, aligned_with, parts, multiplier, bits] = input;
    const bool ragged = aligned_with >= 0;
    if (ragged != column.type().is(gatherer_.ragged)) return false;
    const Py_buffer* values = View(ragged ? column.attr(gatherer_.values) : nb::borrow(column), dtype.c_str()[0]);
    if (!values) return false;
    Column added{values->buf};
    for (int64_t size : item_shape) added.per_row *= size;
    const bool flat = values->ndim == 1 && added.per_row == 1;
    if (!flat && !std::equal(item_shape.begin(), item_shape.end(), values->shape + 1, values->shape + values->ndim)) {
      return false;
    }
    int64_t examples = values->shape[0];
    if (ragged) {
      const Py_buffer* offsets = View(column.attr(gatherer_.offsets), 'i');
      if (!offsets || offsets->ndim != 1 || !offsets->shape[0]) return false;
      const auto *first = added.offsets = static_cast<const int64_t*>(offsets->buf), *end = first + offsets->shape[0];
      if (*first != 0 || end[-1] != examples || !std::is_sorted(first, end)) return false;
      examples = offsets->shape[0] - 1;
    }
    if (!columns_.empty() && examples != size_) return false;
    size_ = examples;
    columns_.push_back(added);
    return !ragged || std::equal(added.offsets, added.offsets + size_, columns_[aligned_with].offsets);
  }

  // Adds a feature cross of earlier columns, hashed as by `crossed` in graph/ops/lookups.py.
  void AddCross(const InputFields& input) {
    const auto& [name, dtype, item_shape, aligned_with, parts, multiplier, bits] = input;
    std::vector<uint64_t>& rows = crosses_.emplace_back(size_);
    for (int part : parts) {
      const auto* ids = static_cast<const uint64_t*>(columns_[part].values);
      for (int64_t at = 0; at < size_; ++at) rows[at] = (rows[at] * multiplier + ids[at]) & ((1ull << bits) - 1);
    }
    columns_.push_back({rows.data()});
  }

  int64_t size() const { return size_; }

  int64_t Items(int64_t start, int64_t stop) const {
    int64_t most = 0;
    for (int input : gatherer_.segmented) most = std::max(most, columns_[input].Row(stop) - columns_[input].Row(start));
    return most;
  }

  std::optional<std::pair<size_t, int64_t>> Fill(int64_t start, int64_t stop, Workspace& workspace) const {
    // Releasing the GIL costs more than a few rows do, if another thread takes it.
    std::optional<nb::gil_scoped_release> release;
    if (stop - start > 8) release.emplace();
    if (const auto bad = Gather(gatherer_.reads, columns_, start, stop, workspace.matrices)) {
      return std::pair{bad->slot, bad->position};
    }
    for (const auto& [input, number, place] : gatherer_.copies) {
      const Column& column = columns_[input];
      const Matrix& matrix = workspace.matrices[number];
      float* out = matrix.values + place;
      for (int64_t row = column.Row(start); row < column.Row(stop); ++row, out += matrix.stride) {
        std::copy_n(static_cast<const float*>(column.values) + row * column.per_row, column.per_row, out);
      }
    }
    int32_t *offsets = workspace.offsets.data(), *owners = workspace.owners.data();
    for (int input : gatherer_.segmented) {
      const int64_t* given = columns_[input].offsets + start;
      const int64_t size = stop - start, room = workspace.offsets.shape(1), items = workspace.owners.shape(1);
      for (int64_t at = 0; at < room; ++at) offsets[at] = given[std::min(at, size)] - given[0];
      for (int64_t at = 0; at < size; ++at) std::fill(owners + offsets[at], owners + offsets[at + 1], at);
      std::fill(owners + offsets[size], owners + items, 0);
      offsets += room, owners += items;
    }
    return std::nullopt;
  }

 private:
  // Returns a view of an array, or null if its type is wrong. `kind` is the first letter of the declared dtype. Signed
  // and unsigned integers are both accepted, as long as they keep their values.
  const Py_buffer* View(nb::object array, char kind) {
    Py_buffer& view = views_.emplace_back();
    if (!PyObject_CheckBuffer(array.ptr()) || PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
      PyErr_Clear();
      views_.pop_back();
      return nullptr;
    }
    const char format = view.format[1] ? '?' : view.format[0];
    if (!view.ndim) return nullptr;
    if (kind == 'f') return format == 'f' ? &view : nullptr;
    if (view.itemsize != 8 || !std::strchr("lqLQ", format)) return nullptr;
    const auto* first = static_cast<const int64_t*>(view.buf);
    const bool signed_for_unsigned = kind == 'u' && (format == 'l' || format == 'q');
    return signed_for_unsigned && std::any_of(first, first + view.len / 8, [](int64_t id) { return id < 0; }) ? nullptr
                                                                                                            : &view;
  }

  const Gatherer& gatherer_;
  std::vector<Py_buffer> views_;
  std::vector<Column> columns_;
  std::vector<std::vector<uint64_t>> crosses_;
  int64_t size_ = 0;
};

std::unique_ptr<Request> Bind(const Gatherer& gatherer, nb::dict columns) {
  auto request = std::make_unique<Request>(gatherer);
  for (const InputFields& input : gatherer.inputs) {
    if (!std::get<4>(input).empty()) {
      request->AddCross(input);
      continue;
    }
    const nb::object column = nb::borrow(PyDict_GetItem(columns.ptr(), std::get<0>(input).ptr()));
    if (!column.is_valid() || !request->Add(column, input)) return nullptr;
  }
  return request;
}

}  // namespace
}  // namespace slotgraph

void BindGathering(nb::module_& module) {
  using namespace slotgraph;
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<std::vector<Array<float>>, Array<int32_t>, Array<int32_t>>(), nb::arg("matrices").noconvert(),
           nb::arg("offsets").noconvert(), nb::arg("owners").noconvert());
  nb::class_<Request>(module, "Request")
      .def_prop_ro("size", &Request::size)
      .def("items", &Request::Items)
      .def("fill", &Request::Fill);
  nb::class_<Gatherer>(module, "Gatherer")
      .def(nb::init<std::vector<InputFields>, std::vector<ReadFields>, std::vector<Copy>, std::vector<int>, nb::object>())
      .def("bind", &Bind, nb::keep_alive<0, 1>());
}
