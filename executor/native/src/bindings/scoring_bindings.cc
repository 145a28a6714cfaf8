// Bindings for the scorer. A result of None leaves the rows to Python, which converts them or names what is wrong.
#include <list>

#include "bindings/described.h"
#include "bindings/python_cells.h"
#include "scoring/model.h"

namespace slotgraph {
namespace {

// Releasing the GIL costs more than a few rows do, if another thread takes it.
constexpr size_t kFewRows = 8;

template <typename Work>
auto ReleasedIfMany(size_t rows, Work work) {
  std::optional<nb::gil_scoped_release> released;
  if (rows > kFewRows) released.emplace();
  return work();
}

// Reads Python values into a request's rows, and holds on to them, since the rows point into their text.
class PythonRows {
 public:
  bool ReadTable(nb::handle table, Rows* rows) {
    if (IsList(table.ptr())) {
      for (const nb::handle row : table) {
        if (!ReadRow(row, rows)) return false;
      }
      return rows->Finish(false), true;
    }
    if (!PyDict_CheckExact(table.ptr())) return false;
    std::optional<size_t> size;
    for (const auto [key, values] : nb::borrow<nb::dict>(table)) {
      std::string_view name;
      if (!NameOf(key.ptr(), &name) || !IsList(values.ptr()) || (size = size.value_or(Py_SIZE(values.ptr()))) != Py_SIZE(values.ptr())) return false;
      if (RequestColumn* column = rows->Begin(name)) {
        *column = {};
        for (size_t row = 0; row < size; ++row) {
          if (!Add(PySequence_Fast_GET_ITEM(values.ptr(), row), column)) return false;
        }
      }
    }
    return rows->size = size.value_or(0), rows->Finish(true), true;
  }

  bool ReadRow(nb::handle row, Rows* rows) {
    if (!PyDict_CheckExact(row.ptr())) return false;
    PyObject *key, *value;
    for (Py_ssize_t place = 0; PyDict_Next(row.ptr(), &place, &key, &value);) {
      std::string_view name;
      if (!NameOf(key, &name)) return false;
      RequestColumn* column = rows->Begin(name);
      if (column ? !Add(value, column) : MayHoldFields(value)) return false;
    }
    return rows->EndRow(), true;
  }

 private:
  static bool NameOf(PyObject* key, std::string_view* name) {
    Py_ssize_t size;
    const char* text = PyUnicode_CheckExact(key) ? PyUnicode_AsUTF8AndSize(key, &size) : nullptr;
    return text ? (*name = {text, static_cast<size_t>(size)}, true) : (PyErr_Clear(), false);
  }

  static bool MayHoldFields(PyObject* value) {
    const auto is_plain = [](PyObject* each) { return each == Py_None || PyUnicode_Check(each) || PyLong_Check(each) || PyFloat_Check(each); };
    return IsList(value) ? !std::all_of(PySequence_Fast_ITEMS(value), PySequence_Fast_ITEMS(value) + Py_SIZE(value), is_plain) : !is_plain(value);
  }

  bool Word(PyObject* value, Cells* cells, uint64_t* word) {
    const bool had_numbers = cells->has_numbers;
    if (!AppendScalar(value, cells)) return false;
    *word = cells->words.back(), cells->words.pop_back(), cells->has_numbers = had_numbers;
    if (PyUnicode_CheckExact(value) && *word >> 56 == 0xff) held_.push_back(nb::borrow(value));
    return true;
  }

  bool Add(PyObject* value, RequestColumn* column) {
    uint64_t word;
    if (!IsList(value)) return Word(value, &column->cells, &word) && (column->AddSingle(word), true);
    column->BeginList();
    for (Py_ssize_t at = 0; at < Py_SIZE(value); ++at) {
      if (!Word(PySequence_Fast_GET_ITEM(value, at), &column->cells, &word)) return false;
      column->cells.words.push_back(word);
    }
    return column->EndList(), true;
  }

  std::vector<nb::object> held_;
};

// Borrows NumPy's arrays as columns.
class Borrowed {
 public:
  explicit Borrowed(nb::handle ragged) : ragged_(ragged) {}
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  // Adds a column. Returns false unless it is contiguous, and has as many examples as the others.
  bool Add(nb::handle given) {
    const bool is_ragged = given.is_valid() && given.type().is(ragged_);
    Column& column = columns.emplace_back();
    if (!given.is_valid() || !View(is_ragged ? given.attr("values") : given, &column.values)) return false;
    if (is_ragged) {
      if (!View(given.attr("offsets"), &column.offsets) || column.offsets.type != Type::kSigned || column.offsets.rank() != 1) return false;
      const int64_t *first = column.offsets.integers(), *end = first + column.offsets.rows();
      if (first == end || *first || end[-1] != column.values.rows() || !std::is_sorted(first, end)) return false;
    }
    return columns[0].examples() == column.examples();
  }

  // Adds a feed. Returns false unless it is as it was declared. An int64 slot may hold ids up to 2**64 - 1.
  bool Add(nb::handle given, const Declared& feed) {
    if (!Add(given) || columns.back().is_ragged() != (feed.slot >= 0) || views_.back().format[0] == 'd') return false;
    Tensor& values = columns.back().values;
    const bool is_flat = values.rank() == 1 && feed.item_shape.Count() == 1;
    if ((!is_flat && !(values.shape == feed.ShapeFor(values.rows()))) || (values.type == Type::kFloat) != (feed.type() == Type::kFloat)) return false;
    if (values.type == feed.type()) return !(feed.dtype == "bool" && values.data == views_.back().buf);
    const bool has_top_bit = std::any_of(values.integers(), values.integers() + values.size(), [](int64_t id) { return id < 0; });
    if (!has_top_bit) values.type = feed.type();
    return !has_top_bit || values.type == Type::kUnsigned;
  }

  std::vector<Column> columns;

 private:
  bool View(nb::handle array, Tensor* tensor) {
    Py_buffer view;
    if (!PyObject_CheckBuffer(array.ptr()) || PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return PyErr_Clear(), false;
    views_.push_back(view);
    const char format = view.format[1] ? 0 : view.format[0];
    if (!view.ndim || view.ndim > kMostAxes || !(format == 'f' || format == '?' || (format && view.itemsize == 8 && std::strchr("lqLQd", format)))) return false;
    Axes shape;
    for (int axis = 0; axis < view.ndim; ++axis) shape.Add(view.shape[axis]);
    if (format != '?') return *tensor = Tensor(format == 'f' ? Type::kFloat : format == 'l' || format == 'q' ? Type::kSigned : Type::kUnsigned, shape, view.buf), true;
    *tensor = Tensor(Type::kFloat, shape);
    return std::copy_n(static_cast<const bool*>(view.buf), tensor->size(), tensor->floats()), true;
  }

  nb::handle ragged_;
  std::list<Py_buffer> views_;
};

// Keeps only the first example of a column whose examples are all the same.
void Collapse(Column& column) {
  const int64_t examples = column.examples(), rows = examples ? column.Start(1) : 0;
  const size_t bytes = rows * column.values.strides[0] * column.values.value_bytes();
  for (int64_t at = 1; at < examples; ++at) {
    if (column.Start(at + 1) != (at + 1) * rows || std::memcmp(column.values.data, column.values.data + at * bytes, bytes)) return;
  }
  if (examples) column = {column.values.Sliced(0, 0, rows), column.is_ragged() ? column.offsets.Sliced(0, 0, 2) : Tensor()};
}

class Scorer {
 public:
  // `ragged` is the class of variable-length columns, and `failure` that of the errors, which takes a kind, a message
  // and a row.
  Scorer(nb::object described, nb::object ragged, nb::object failure, int64_t most_items, int64_t helpers)
      : described_(described), model_(described_.root(), nullptr), ragged_(ragged), failure_(failure), empty_(nb::module_::import_("numpy").attr("empty")),
        effort_{false, helpers, most_items} {
    for (const char* name : {"float32", "int64", "uint64"}) dtypes_.push_back(nb::module_::import_("numpy").attr("dtype")(name));
    for (size_t at = 0; model_.program && at < model_.program->feeds.size(); ++at) feeds_.push_back(nb::cast(model_.program->feeds[at].name));
  }

  // Scores a list of dicts or a dict of lists, with the context's dict if it isn't None.
  nb::object Predict(nb::handle table, nb::handle context) const {
    PythonRows reader;
    Effort effort = effort_;
    effort.ranks = !context.is_none();
    Rows shared(model_.encoder->columns), rows(model_.encoder->columns, effort.ranks ? &shared : nullptr);
    shared.is_context = true;
    try {
      if ((effort.ranks && !reader.ReadRow(context, &shared)) || !reader.ReadTable(table, &rows) || !rows.size) return nb::none();
      return Outputs(ReleasedIfMany(rows.size, [&] { return model_.Score(model_.Encode(rows, effort, false), rows.size, effort); }));
    } catch (const Failure&) {
      return nb::none();
    }
  }

  // Runs the program on a dict of its feeds. If it `ranks`, what all the examples share is worked out once.
  nb::object Run(nb::dict given, bool ranks) const {
    Borrowed feeds(ragged_);
    for (size_t at = 0; at < feeds_.size(); ++at) {
      if (!feeds.Add(PyDict_GetItem(given.ptr(), feeds_[at].ptr()), model_.program->feeds[at])) return nb::none();
    }
    const int64_t examples = feeds.columns.at(0).examples();
    if (ranks) std::for_each(feeds.columns.begin(), feeds.columns.end(), Collapse);
    return Raising([&] { return Outputs(ReleasedIfMany(examples, [&] { return model_.program->Run(feeds.columns, examples, {ranks, effort_.helpers, effort_.most_items}); })); });
  }

  // Returns the columns that counters and histories give rows with these encoded fields, by name.
  nb::dict Complete(nb::dict fields, int64_t rows, const std::string& history) const {
    Borrowed encoded(ragged_);
    AddFields(*model_.encoder, fields, rows, &encoded);
    Raising([&] { ReleasedIfMany(rows, [&] { model_.live->Complete(&encoded.columns, rows); }); });
    nb::dict completed;
    if (const int64_t field = model_.encoder->Find(history); field >= 0) completed[history.c_str()] = ToPython(encoded.columns[field]);
    if (!model_.live->counters_feed.empty()) completed[model_.live->counters_feed.c_str()] = ToPython(encoded.columns.back());
    return completed;
  }

  // Checks events with these encoded fields and, if it `adds` them, returns what became of them.
  nb::tuple Observe(nb::dict fields, nb::ndarray<bool, nb::ndim<1>, nb::c_contig, nb::device::cpu> is_counted, double now, bool adds) const {
    const int64_t rows = is_counted.size();
    Borrowed encoded(ragged_);
    AddFields(*model_.observer, fields, rows, &encoded);
    const Observed observed = Raising([&] {
      const nb::gil_scoped_release released;
      std::vector<Event> events = model_.live->Read(encoded.columns, rows, now);
      return adds ? model_.live->Add(std::move(events), is_counted.data()) : Observed{};
    });
    return nb::make_tuple(observed.counted, observed.repeated, observed.too_old);
  }

  // Returns the user, seconds, nanoseconds and item of each event that these users have had since the stored ones.
  nb::list LiveEvents(nb::list users) const {
    nb::list events;
    for (const nb::handle user : users) {
      for (const auto& [time, nanoseconds, key, item] : model_.live->LiveItems(nb::cast<uint64_t>(user))) events.append(nb::make_tuple(user, time, nanoseconds, item));
    }
    return events;
  }

  double watermark() const { return model_.live->watermark(); }

 private:
  // A field that no event reads, such as an id's text, may be of any type.
  static void AddFields(const RowEncoder& encoder, const nb::dict& fields, int64_t rows, Borrowed* encoded) {
    for (const std::string& name : encoder.fields) {
      if (!encoded->Add(PyDict_GetItemString(fields.ptr(), name.c_str())) && !encoded->columns.back().values.data) encoded->columns.back().values = Tensor(Type::kSigned, {rows, 0});
    }
  }

  template <typename Work>
  auto Raising(Work work) const -> decltype(work()) {
    try {
      return work();
    } catch (const Failure& failure) {
      PyErr_SetObject(failure_.ptr(), nb::make_tuple(static_cast<int>(failure.kind), nb::steal(PyUnicode_DecodeUTF8(failure.what(), std::strlen(failure.what()), "replace")), failure.row).ptr());
      throw nb::python_error();
    }
  }

  nb::object ToPython(const Tensor& tensor) const {
    const nb::object shape = nb::steal(PyTuple_New(tensor.rank()));
    for (int axis = 0; axis < tensor.rank(); ++axis) PyTuple_SET_ITEM(shape.ptr(), axis, PyLong_FromLongLong(tensor.shape[axis]));
    nb::object array = empty_(shape, dtypes_[static_cast<int>(tensor.type)]);
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_WRITABLE)) throw nb::python_error();
    if (view.len) std::memcpy(view.buf, tensor.data, view.len);
    return PyBuffer_Release(&view), array;
  }

  nb::object ToPython(const Column& column) const {
    return column.is_ragged() ? ragged_(ToPython(column.values), ToPython(column.offsets)) : ToPython(column.values);
  }

  nb::object Outputs(std::vector<Column> outputs) const {
    nb::dict named;
    for (size_t at = 0; at < outputs.size(); ++at) {
      const Declared& declared = model_.program->outputs[at];
      nb::object values = ToPython(outputs[at].values);
      if (declared.dtype == "bool") values = values.attr("astype")("bool");
      named[nb::cast(declared.name)] = outputs[at].is_ragged() ? ragged_(values, ToPython(outputs[at].offsets)) : values;
    }
    return named;
  }

  Described described_;
  Model model_;
  nb::object ragged_, failure_, empty_;
  Effort effort_;
  std::vector<nb::object> dtypes_, feeds_;
};

}  // namespace
}  // namespace slotgraph

void BindScoring(nb::module_& module) {
  using namespace slotgraph;
  nb::class_<Scorer>(module, "Scorer")
      .def(nb::init<nb::object, nb::object, nb::object, int64_t, int64_t>())
      .def("predict", &Scorer::Predict, nb::arg().none(), nb::arg().none())
      .def("run", &Scorer::Run)
      .def("complete", &Scorer::Complete)
      .def("observe", &Scorer::Observe)
      .def("live_events", &Scorer::LiveEvents)
      .def_prop_ro("watermark", &Scorer::watermark);
  module.def("checksum", [](Vector<uint8_t> bytes) { return Checksum(reinterpret_cast<const char*>(bytes.data()), bytes.size()); });
}
