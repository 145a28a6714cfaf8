// Implements slotgraph.h. Every function turns exceptions into a result.
#include "library/interface.h"

#include <chrono>

#include "text/unicode.h"

namespace slotgraph {
namespace {

struct Result : slotgraph_result {
  std::string message;
  std::vector<float> values;
};

constexpr slotgraph_result kOutOfMemory{SLOTGRAPH_TOO_LARGE, "there is not enough memory", 0, 0, nullptr};

struct BadCall : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

template <typename T>
T& Given(T* argument, const char* name) { return argument ? *argument : throw BadCall(std::string(name) + " is null"); }

template <typename Work>
const slotgraph_result* Guarded(Work work) noexcept try {
  auto result = std::make_unique<Result>();
  try {
    work(*result);
  } catch (const Failure& failure) {
    *result = {{failure.kind}, AsUtf8((failure.row < 0 ? "" : "row " + std::to_string(failure.row) + ": ") + failure.what()), {}};
  } catch (const BadCall& error) {
    *result = {{SLOTGRAPH_BAD_CALL}, error.what(), {}};
  }
  result->text = result->message.c_str(), result->scores = result->values.data();
  return result.release();
} catch (...) {  // the standard library throws only for lack of memory, or for a size that could never be had
  return &kOutOfMemory;
}

uint64_t WordOf(const slotgraph_column& column, int64_t at, Cells* cells) {
  if (!column.values || (column.missing && column.missing[at])) return 0;
  switch (column.type) {
    case SLOTGRAPH_INT64: return cells->Word(static_cast<const int64_t*>(column.values)[at]);
    case SLOTGRAPH_UINT64: return cells->Word(static_cast<const uint64_t*>(column.values)[at]);
    case SLOTGRAPH_FLOAT: return cells->Word(static_cast<const float*>(column.values)[at]);
    case SLOTGRAPH_DOUBLE: return cells->Word(static_cast<const double*>(column.values)[at]);
    case SLOTGRAPH_TEXT: break;
    default: throw BadCall("the type of column " + Quoted(AsUtf8(column.name)) + " is unknown");
  }
  const char* text = static_cast<const char* const*>(column.values)[at];
  return text ? cells->Word(text) : 0;
}

void ReadColumns(const slotgraph_rows& given, Rows* rows) {
  if ((rows->size = given.row_count) >= INT32_MAX) throw Failure(Failure::kTooLarge, "a request has fewer than 2**31 rows");
  for (const slotgraph_column* column = given.columns; column < given.columns + given.column_count; ++column) {
    Cells* cells = rows->Whole(&Given(column->name, "a column's name"));
    if (!cells) continue;
    const int64_t *offsets = column->offsets, first = offsets ? offsets[0] : 0, last = offsets ? offsets[rows->size] : rows->size;
    if (offsets && (first < 0 || !std::is_sorted(offsets, offsets + rows->size + 1) || last - first > INT32_MAX)) {
      throw Failure(Failure::kBadRows, "column " + Quoted(column->name) + " has offsets that don't rise");
    }
    for (size_t row = 0; offsets && row <= rows->size; ++row) cells->offsets.push_back(offsets[row] - first);
    for (int64_t at = first; at < last; ++at) cells->words.push_back(WordOf(*column, at, cells));
  }
  rows->Finish(true);
}

// JSON's parser has checked its own text.
void CheckText(const Rows& rows) {
  for (size_t at = 0; at < rows.columns.size(); ++at) {
    const Cells& cells = rows.columns[at].cells;
    for (size_t row = 0; row < cells.rows(); ++row) {
      for (size_t item = cells.Start(row); item < cells.Start(row + 1); ++item) {
        const std::string_view text = cells.Read(cells.words[item]).text;
        if (!IsAscii(text) && !IsUtf8(text)) throw Failure(Failure::kBadRows, "column " + Quoted(rows.names.names[at]) + " is not UTF-8", row);
      }
    }
  }
}

// Returns what the rows point into, if anything.
JsonDocument ReadRows(const slotgraph_rows* argument, Rows* rows) {
  const slotgraph_rows& given = Given(argument, "the rows");
  if (!!given.json + !!given.columns + !!given.arrow_array != 1) throw BadCall("the rows must be exactly one of JSON, columns and an Arrow array");
  if (given.json) return ReadJsonRows({given.json, given.json_bytes}, rows);
  given.columns ? ReadColumns(given, rows) : ReadArrowRows(Given(given.arrow_schema, "the Arrow schema"), *given.arrow_array, rows);
  CheckText(*rows);
  return {nullptr, yyjson_doc_free};
}

void Score(const Model& model, const Rows& rows, Result& result) {
  const Effort effort{rows.has_context()};
  for (const Declared& output : model.program->outputs) result.width += output.item_shape.Count();
  if ((result.rows = rows.size)) result.values = SideBySide(model.Score(model.Encode(rows, effort, true), rows.size, effort), rows.size);
}

}  // namespace

std::vector<float> SideBySide(const std::vector<Column>& outputs, int64_t rows) {
  std::vector<float> scores;
  for (int64_t row = 0; row < rows; ++row) {
    for (const Column& output : outputs) {
      const Tensor& values = output.values;
      for (int64_t at = row * values.strides[0]; at < (row + 1) * values.strides[0]; ++at) {
        if (values.type != Type::kFloat && (values.integers()[at] > 1 << 24 || values.integers()[at] < (values.type == Type::kSigned ? -(1 << 24) : 0))) {
          throw Failure(Failure::kBadRows, "an output is a whole number that a float can't hold", row);
        }
        scores.push_back(values.type == Type::kFloat ? values.floats()[at] : values.integers()[at]);
      }
    }
  }
  return scores;
}

}  // namespace slotgraph

using namespace slotgraph;

int32_t slotgraph_interface_version(void) { return SLOTGRAPH_INTERFACE_VERSION; }

void slotgraph_free(const slotgraph_result* result) {
  if (result != &kOutOfMemory) delete static_cast<const Result*>(result);
}

const slotgraph_result* slotgraph_open(const char* path, int32_t flags, slotgraph_model** model) {
  return Guarded([&](Result&) {
    Given(model, "the model's place") = nullptr;
    if (flags & ~SLOTGRAPH_IN_PLACE) throw BadCall("a flag is unknown");
    auto opened = std::make_unique<slotgraph_model>();
    opened->in_place = flags & SLOTGRAPH_IN_PLACE;
    opened->current = OpenModel(&Given(path, "the path"), opened->in_place, nullptr, &opened->about);
    *model = opened.release();
  });
}

void slotgraph_close(slotgraph_model* model) { delete model; }

const slotgraph_result* slotgraph_describe(slotgraph_model* model) {
  return Guarded([&](Result& result) {
    const std::lock_guard lock(Given(model, "the model").swapping);
    result.message = model->about;
  });
}

const slotgraph_result* slotgraph_score(slotgraph_model* model, const slotgraph_rows* given) {
  return Guarded([&](Result& result) {
    const auto version = Given(model, "the model").Current();
    Rows rows(version->encoder->columns);
    const JsonDocument held = ReadRows(given, &rows);
    Score(*version, rows, result);
  });
}

const slotgraph_result* slotgraph_rank(slotgraph_model* model, const slotgraph_rows* context, const slotgraph_rows* candidates) {
  return Guarded([&](Result& result) {
    const auto version = Given(model, "the model").Current();
    Rows shared(version->encoder->columns), rows(version->encoder->columns, &shared);
    shared.is_context = true;
    const JsonDocument held[] = {ReadRows(context, &shared), ReadRows(candidates, &rows)};
    Score(*version, rows, result);
  });
}

const slotgraph_result* slotgraph_update(slotgraph_model* model, const char* path) {
  return Guarded([&](Result&) {
    const std::lock_guard one_at_a_time(Given(model, "the model").updating);
    std::string about;
    std::shared_ptr<const Model> other = OpenModel(&Given(path, "the path"), model->in_place, model->Current().get(), &about);
    const std::lock_guard lock(model->swapping);
    model->current.swap(other), model->about.swap(about);
  });
}

const slotgraph_result* slotgraph_observe(slotgraph_model* model, const slotgraph_rows* events) {
  return Guarded([&](Result& result) {
    const auto version = Given(model, "the model").Current();
    if (!version->live) throw BadCall("this model has no counters or histories, so it takes no events");
    Rows rows(version->observer->columns);
    const JsonDocument held = ReadRows(events, &rows);
    const double now = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
    const Observed observed = !rows.size ? Observed{} : version->live->Add(version->live->Read(version->observer->Encode(rows, INT32_MAX, true), rows.size, now));
    result.message = "{\"counted\": " + std::to_string(observed.counted) + ", \"repeated\": " + std::to_string(observed.repeated) +
                     ", \"too_old\": " + std::to_string(observed.too_old) + "}";
  });
}
