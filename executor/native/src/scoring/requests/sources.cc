// Reads a request's rows from JSON, or from Arrow's C data interface.
#include "scoring/requests/rows.h"

namespace slotgraph {
namespace {

constexpr int kMostNesting = 16;

class JsonReader {
 public:
  explicit JsonReader(Rows* rows) : rows_(*rows) {}

  void Row(yyjson_val* object) {
    if (!yyjson_is_obj(object)) throw Failure(Failure::kBadRows, "it is not a JSON object", rows_.size);
    Members(object, "", 0);
    rows_.EndRow();
  }

 private:
  [[noreturn]] void Refuse(std::string_view name, const char* why) const { throw Failure(Failure::kBadRows, "column " + Quoted(name) + why, rows_.size); }

  // A nested object's members are named as a struct's fields are.
  void Members(yyjson_val* object, const std::string& prefix, int depth) {
    size_t at, count;
    yyjson_val *key, *value;
    std::string joined;
    yyjson_obj_foreach(object, at, count, key, value) {
      std::string_view name(yyjson_get_str(key), yyjson_get_len(key));
      if (depth) name = (joined = prefix).append(name);
      if (RequestColumn* column = rows_.Begin(name)) {
        Value(name, value, column);
      } else if (yyjson_is_ctn(value) && depth < kMostNesting) {
        yyjson_is_obj(value) ? Members(value, std::string(name) + ".", depth + 1) : Objects(value, std::string(name) + ".");
      }
    }
  }

  // Reads a list of objects as a list for each of the model's columns that names a member of theirs.
  void Objects(yyjson_val* list, const std::string& prefix) {
    for (const std::string& name : rows_.names.names) {
      RequestColumn* column = name.compare(0, prefix.size(), prefix) ? nullptr : rows_.Begin(name);
      if (!column) continue;
      column->BeginList();
      size_t at, count;
      yyjson_val* item;
      yyjson_arr_foreach(list, at, count, item) {
        yyjson_val* member = item;
        for (size_t start = prefix.size(), stop; start <= name.size(); start = stop + 1) {
          stop = std::min(name.find('.', start), name.size());
          member = yyjson_obj_getn(member, name.data() + start, stop - start);
        }
        column->cells.words.push_back(Word(name, member, column->cells));
      }
      column->EndList();
    }
  }

  void Value(std::string_view name, yyjson_val* value, RequestColumn* column) {
    if (!yyjson_is_arr(value)) return column->AddSingle(Word(name, value, column->cells));
    column->BeginList(), Items(name, value, column->cells, rows_.names.holds_feeds ? kMostNesting : 0), column->EndList();
  }

  void Items(std::string_view name, yyjson_val* list, Cells& cells, int depths_left) {
    size_t at, count;
    yyjson_val* item;
    yyjson_arr_foreach(list, at, count, item) {
      yyjson_is_arr(item) && depths_left ? Items(name, item, cells, depths_left - 1) : cells.words.push_back(Word(name, item, cells));
    }
  }

  uint64_t Word(std::string_view name, yyjson_val* value, Cells& cells) const {
    switch (yyjson_get_type(value)) {
      case YYJSON_TYPE_STR: return cells.Word(std::string_view(yyjson_get_str(value), yyjson_get_len(value)));
      case YYJSON_TYPE_RAW: return cells.Word(std::string_view(yyjson_get_raw(value), yyjson_get_len(value)));
      case YYJSON_TYPE_BOOL: return cells.Word(yyjson_is_true(value) ? "true" : "false");
      case YYJSON_TYPE_NUM:
        return yyjson_is_uint(value) ? cells.Word(yyjson_get_uint(value)) : yyjson_is_sint(value) ? cells.Word(yyjson_get_sint(value)) : cells.Word(yyjson_get_real(value));
      case YYJSON_TYPE_ARR:
      case YYJSON_TYPE_OBJ: Refuse(name, " holds an object or a list of lists, not text, numbers or a list of them");
      default: return 0;
    }
  }

  Rows& rows_;
};

// `nulls` marks the rows in which an enclosing struct is null.
void ReadFields(const ArrowSchema& schema, const ArrowArray& array, int64_t first, const std::string& prefix, std::vector<bool> nulls, Rows* rows) {
  first += array.offset;
  if (const auto* valid = static_cast<const uint8_t*>(array.null_count ? array.buffers[0] : nullptr)) {
    nulls.resize(rows->size);
    for (size_t row = 0; row < rows->size; ++row) nulls[row] = nulls[row] || !(valid[(first + row) / 8] >> (first + row) % 8 & 1);
  }
  for (int64_t at = 0; at < std::min(schema.n_children, array.n_children); ++at) {
    const ArrowSchema& field = *schema.children[at];
    const std::string name = prefix + (field.name ? field.name : "");
    if (Cells* cells = rows->Whole(name)) {
      if (!ReadArrow(field, *array.children[at], first, rows->size, cells)) {
        throw Failure(Failure::kBadRows, "column " + Quoted(name) + " has the Arrow format " + Quoted(field.format) + "; give text, numbers, times or lists of them");
      }
      for (size_t row = 0; row < nulls.size(); ++row) {
        if (nulls[row]) std::fill(cells->words.begin() + cells->Start(row), cells->words.begin() + cells->Start(row + 1), 0);
      }
    } else if (std::string_view(field.format) == "+s") {
      ReadFields(field, *array.children[at], first, name + ".", nulls, rows);
    }
  }
}

}  // namespace

JsonDocument ReadJsonRows(std::string_view text, Rows* rows) {
  JsonDocument document = ParseJson(text.substr(text.substr(0, 3) == "\xef\xbb\xbf" ? 3 : 0), Failure::kBadRows);
  JsonReader reader(rows);
  yyjson_val *const root = yyjson_doc_get_root(document.get()), *row;
  size_t at, count;
  if (!yyjson_is_arr(root)) reader.Row(root);
  yyjson_arr_foreach(root, at, count, row) reader.Row(row);
  rows->Finish(false);
  return document;
}

void ReadArrowRows(const ArrowSchema& schema, const ArrowArray& array, Rows* rows) {
  if (std::string_view(schema.format) != "+s" || array.length < 0) throw Failure(Failure::kBadRows, "Arrow rows are a struct array or a record batch");
  rows->size = array.length;
  ReadFields(schema, array, 0, "", {}, rows);
  rows->Finish(true);
}

}  // namespace slotgraph
