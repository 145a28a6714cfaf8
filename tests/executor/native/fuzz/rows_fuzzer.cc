// A libFuzzer target for the C interface's readers of rows. The first line is a context, and the rest are rows.
#include <cstdlib>
#include <string>
#include <vector>

#include "features/cell_sources.h"
#include "library/slotgraph.h"

namespace {

void Check(const slotgraph_result* result) {
  if (result->status == SLOTGRAPH_BAD_MODEL || !result->text) std::abort();
  slotgraph_free(result);
}

void Use(slotgraph_model* model, const slotgraph_rows& context, const slotgraph_rows& rows) {
  Check(slotgraph_score(model, &rows)), Check(slotgraph_rank(model, &context, &rows)), Check(slotgraph_observe(model, &rows));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static slotgraph_model* model;
  static size_t runs;
  if (runs++ % 5000 == 0) slotgraph_close(model), Check(slotgraph_open(".", SLOTGRAPH_IN_PLACE, &model));
  const std::string text(reinterpret_cast<const char*>(data), size);
  const size_t cut = std::min(text.find('\n'), size);
  const slotgraph_rows context{text.data(), cut};
  Use(model, context, {reinterpret_cast<const char*>(data) + cut, size - cut});
  if (size < 9) return 0;

  // The same bytes as one typed column, and as one Arrow array, of any type.
  const char* names[] = {"user", "item", "price", "tags", "title", "time", "click", "item_history"};
  const char* formats[] = {"l", "L", "f", "g", "b", "c", "tdD", "tsn:UTC", "tss:", "d:38,7", "u"};
  std::vector<int64_t> words(size / 8), offsets{0, 1 % static_cast<int64_t>(size / 8), static_cast<int64_t>(size / 8)};
  std::memcpy(words.data(), data, words.size() * 8);
  const char* texts[] = {text.c_str() + cut, text.c_str()};
  const bool is_text = data[1] % 5 == SLOTGRAPH_TEXT;
  const slotgraph_column column{names[data[0] % 8], data[1] % 5, is_text ? static_cast<const void*>(texts) : words.data(), data[2] & 1 ? data : nullptr,
                                data[2] & 2 && !is_text ? offsets.data() : nullptr};
  Use(model, context, {nullptr, 0, &column, 1, column.offsets || is_text ? 2 : words.size()});
  const int32_t edges[] = {0, static_cast<int32_t>(cut), static_cast<int32_t>(size)};
  const bool is_string = data[3] % 11 == 10;
  const void *buffers[] = {data, is_string ? static_cast<const void*>(edges) : words.data(), data}, *none = nullptr;
  const int64_t length = is_string ? 2 : words.size() / 2;
  ArrowSchema field{formats[data[3] % 11], column.name}, *fields = &field, schema{"+s", "", nullptr, 0, 1, &fields};
  ArrowArray values{length, data[2] & 4, 0, 3, 0, buffers}, *children = &values, batch{length, 0, 0, 1, 1, &none, &children};
  Use(model, context, {nullptr, 0, nullptr, 0, 0, &schema, &batch});
  return 0;
}
