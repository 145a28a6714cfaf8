// Bindings for the feature plan and its fitting. A result of None leaves the rows to the Python reference.
#include "base/thread_pool.h"
#include "bindings/arrays.h"
#include "bindings/described.h"
#include "bindings/python_cells.h"
#include "features/cell_sources.h"
#include "features/encoding.h"
#include "features/extraction.h"
#include "features/key_counts.h"

namespace slotgraph {
namespace {

using tables::ReleasedFor;
using SourceFields = std::tuple<bool, bool, size_t>;
using Places = std::vector<std::optional<size_t>>;  // each input's column in the source, if it has one

class Extractor {
 public:
  explicit Extractor(nb::object described) : described_(described), plan_(ReadPlan(described_.root())) {}

  // Extracts from delimited text. The source has the text's `width` columns, and then one for each of the `constants`.
  nb::object FromText(nb::bytes data, char delimiter, size_t width, const std::vector<std::string>& constants, const Places& places,
                      SourceFields source) const {
    const std::string_view text(data.c_str(), data.size());
    return Run(text.size(), places, width + constants.size(), source, [&](const std::vector<Cells*>& columns, size_t* rows) {
      if (!SplitDelimited(text, delimiter, {columns.begin(), columns.begin() + width}, rows)) return false;
      for (size_t at = 0; at < constants.size(); ++at) {
        if (Cells* column = columns[width + at]) column->words.assign(*rows, column->Word(constants[at]));
      }
      return true;
    });
  }

  // Extracts from an Arrow record batch, given as its two capsules.
  nb::object FromArrow(nb::capsule schema_capsule, nb::capsule array_capsule, const Places& places, SourceFields source) const {
    const auto& schema = *static_cast<const ArrowSchema*>(schema_capsule.data("arrow_schema"));
    const auto& batch = *static_cast<const ArrowArray*>(array_capsule.data("arrow_array"));
    return Run(batch.length * batch.n_children, places, batch.n_children, source, [&](const std::vector<Cells*>& columns, size_t* rows) {
      *rows = batch.length;
      for (size_t at = 0; at < columns.size(); ++at) {
        if (columns[at] && !ReadArrow(*schema.children[at], *batch.children[at], batch.offset, batch.length, columns[at])) return false;
      }
      return true;
    });
  }

  // Extracts from Python values. `lists` has a list for each column.
  nb::object FromPython(nb::list lists, const Places& places, SourceFields source) const {
    const auto list = [&](size_t at) { return PyList_GET_ITEM(lists.ptr(), at); };
    const size_t count = lists.size();
    for (size_t at = 0; at < count; ++at) {
      if (!IsList(list(at)) || Py_SIZE(list(at)) != Py_SIZE(list(0))) return nb::none();
    }
    const size_t each = count ? Py_SIZE(list(0)) : 0;
    if (!each) return nb::none();
    return Run(0, places, count, source, [&](const std::vector<Cells*>& columns, size_t* rows) {
      *rows = each;
      for (size_t at = 0; at < columns.size(); ++at) {
        if (columns[at] && !ReadPython(PySequence_Fast_ITEMS(list(at)), *rows, columns[at])) return false;
      }
      return true;
    });
  }

 private:
  // Reads the cells and runs the plan. `read(columns, &rows)` fills the source's columns that aren't null. The GIL is
  // released if `work` is large.
  template <typename Read>
  nb::object Run(size_t work, const Places& places, size_t width, SourceFields fields, Read read) const {
    if (places.size() != plan_.fixed.size()) throw nb::value_error("there is not one place for each input");
    std::vector<Cells> cells(places.size());
    std::vector<Cells*> columns(width);
    std::vector<const Cells*> inputs;
    for (size_t at = 0; at < places.size(); ++at) {
      if (places[at] && !columns.at(*places[at])) columns[*places[at]] = &cells[at];
      inputs.push_back(places[at] ? columns[*places[at]] : &cells[at]);
    }
    std::optional<ExtractedWriter> out;
    {
      const ReleasedFor released(work);
      size_t rows;
      if (read(columns, &rows) && rows <= INT32_MAX) {
        for (size_t at = 0; at < places.size(); ++at) {
          if (!places[at]) cells[at].words.assign(rows, cells[at].Word(plan_.fixed[at]));
        }
        const auto [decimal_comma, only_ids, most_items] = fields;
        if (Extract(plan_, inputs, {decimal_comma, only_ids, most_items}, &out.emplace(rows))) out.reset();
      }
      cells.clear();
    }
    return out ? ToNumpy(std::move(out->words())) : nb::none();
  }

  Described described_;
  Plan plan_;
};

class Encoder {
 public:
  explicit Encoder(nb::object described) : described_(described), encodings_(ReadEncodings(described_.root())) {}

  nb::object Encode(Vector<uint64_t> words) const {
    std::optional<RecordEncoder> encoder;
    std::vector<uint8_t> bytes;
    {
      const ReleasedFor released(words.size());
      const Extracted examples(words.data(), words.size());
      bytes.resize(encoder.emplace(encodings_, examples).offsets.back());
      if (!encoder->Write(bytes.data())) encoder.reset();
    }
    if (!encoder) return nb::none();
    return nb::make_tuple(ToNumpy(std::move(bytes)), ToNumpy(std::move(encoder->offsets)), encoder->unseen, encoder->looked_up);
  }

 private:
  Described described_;
  std::vector<Encoding> encodings_;
};

using ColumnWidths = std::vector<std::tuple<size_t, size_t>>;  // each column's number, and its items in an example

// Returns one buffer with the given rows of several buffers, which must have the same columns.
nb::object TakeRows(const std::vector<std::tuple<Vector<uint64_t>, Vector<int64_t>>>& parts) {
  std::vector<uint64_t> words;
  {
    const nb::gil_scoped_release released;
    std::vector<ChosenRows> chosen;
    for (const auto& [buffer, rows] : parts) chosen.push_back({Extracted(buffer.data(), buffer.size()), rows.data(), rows.size()});
    words = Taken(chosen);
  }
  return ToNumpy(std::move(words));
}

// Counts the keys of some columns, to fit vocabularies. Only one thread at a time may use it.
class Counter {
 public:
  Counter(ColumnWidths columns, const std::vector<uint64_t>& firsts) : columns_(std::move(columns)), counts_(firsts.begin(), firsts.end()) {
    if (counts_.size() != columns_.size()) throw nb::value_error("there is not one ordinal for each column");
  }

  void Add(Vector<uint64_t> words, size_t start, size_t stop, uint64_t position, int64_t helpers) {
    nb::gil_scoped_release released;
    const Extracted examples(words.data(), words.size());
    Extracted::Require(start <= stop && stop <= examples.rows);
    for (const auto& [number, width] : columns_) examples.Column(number, width);
    std::atomic<bool> out_of_memory = false;
    const auto count = [&](int64_t at) {
      const ExtractedColumn& column = examples.columns[std::get<0>(columns_[at])];
      try {
        counts_[at].Add(column, column.ragged ? column.offsets[start] : start, column.ragged ? column.offsets[stop] : stop, position);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    };
    Tasks tasks(columns_.size(), count);
    helpers > 0 ? ThreadPool::Get().Run(tasks, helpers) : tasks.Work(true);
    if (out_of_memory) throw std::bad_alloc();
  }

  std::vector<size_t> Sizes() const {
    std::vector<size_t> sizes;
    for (const KeyCounts& each : counts_) sizes.push_back(each.size());
    return sizes;
  }

  nb::tuple Drain(size_t at) {
    std::vector<Tally> tallies;
    std::vector<int64_t> edges;
    {
      nb::gil_scoped_release released;
      tallies = counts_.at(at).Drain(&edges);
    }
    return nb::make_tuple(ToNumpy<Tally, uint64_t>(std::move(tallies)), ToNumpy(std::move(edges)));
  }

 private:
  ColumnWidths columns_;
  std::vector<KeyCounts> counts_;
};

nb::object MergeTallies(Vector<uint64_t> tallies, uint64_t least) {
  std::vector<Tally> frequent;
  {
    nb::gil_scoped_release released;
    KeyCounts counts;
    counts.Add(reinterpret_cast<const Tally*>(tallies.data()), tallies.size() / 3);
    frequent = counts.Frequent(least);
    frequent.shrink_to_fit();
  }
  return ToNumpy<Tally, uint64_t>(std::move(frequent));
}

}  // namespace
}  // namespace slotgraph

void BindFeatures(nb::module_& module) {
  using namespace slotgraph;
  nb::class_<Extractor>(module, "Extractor")
      .def(nb::init<nb::object>())
      .def("from_text", &Extractor::FromText)
      .def("from_arrow", &Extractor::FromArrow)
      .def("from_python", &Extractor::FromPython);
  nb::class_<Encoder>(module, "Encoder").def(nb::init<nb::object>()).def("encode", &Encoder::Encode);
  nb::class_<Counter>(module, "Counter")
      .def(nb::init<ColumnWidths, const std::vector<uint64_t>&>())
      .def("add", &Counter::Add)
      .def("sizes", &Counter::Sizes)
      .def("drain", &Counter::Drain);
  module.def("dict_columns", &DictColumns);
  module.def("take_rows", &TakeRows);
  module.def("merge_tallies", &MergeTallies);
}
