// A libFuzzer target for the feature plan: text and Arrow arrays in, records and counts out.
#include <cstdlib>
#include <map>
#include <string>

#include "features/cell_sources.h"
#include "features/encoding.h"
#include "features/extraction.h"
#include "features/key_counts.h"

using namespace slotgraph;

namespace {

void Require(bool holds) {
  if (!holds) std::abort();
}

// The same text, split the slow way, as Arrow strings.
Cells ThroughArrow(std::string_view text, char delimiter, size_t column, std::vector<char>* bytes) {
  std::vector<int32_t> offsets{0};
  for (size_t at = 0, place = 0; at < text.size(); ++at) {
    const bool ends = text[at] == delimiter || text[at] == '\n';
    if (place == column && ends) offsets.push_back(bytes->size());
    if (place == column && !ends && text[at] != '\r') bytes->push_back(text[at]);
    place = text[at] == '\n' ? 0 : place + ends;
  }
  bytes->reserve(1);
  const void* buffers[] = {nullptr, offsets.data(), bytes->data()};
  Cells cells;
  Require(ReadArrow({"u"}, {static_cast<int64_t>(offsets.size() - 1), 0, 0, 3, 0, buffers}, 0, offsets.size() - 1, &cells));
  return cells;
}

std::vector<Encoding> EncodingsFor(const Extracted& examples, const Step& step, uint8_t choice, const IdMap& map) {
  std::vector<Encoding> encodings;
  for (const ExtractedColumn& column : examples.columns) {
    const size_t width = column.ragged ? 0 : step.kind == Step::kNumbers ? step.size : 1;
    auto kind = column.value_bytes == 1 ? Encoding::kText : static_cast<Encoding::Kind>(choice % Encoding::kText);
    const size_t value_bytes = kind == Encoding::kText ? 1 : choice & 8 ? 4 : 8;
    encodings.push_back({kind, choice / 16u, {std::shared_ptr<void>(), &map}, std::vector<double>(2 * width, 2), choice > 127, choice > 191, width, value_bytes});
  }
  return encodings;
}

void EncodeAndCount(const std::vector<uint64_t>& words, const Step& step, uint8_t choice) {
  const Extracted examples(words.data(), words.size());
  IdMap map;
  for (const ExtractedColumn& column : examples.columns) {
    if (column.value_bytes != sizeof(uint64_t)) continue;
    std::map<uint64_t, uint64_t> expected;
    column.WithCodes([&](auto code_of) {
      for (size_t item = 0; item < column.items; ++item) ++expected[column.Value(code_of(item))];
    });
    expected.erase(kMissingKey);
    KeyCounts counts;
    counts.Add(column, 0, column.items, 0);
    std::vector<int64_t> edges;
    const std::vector<Tally> tallies = counts.Drain(&edges);
    Require(tallies.size() == expected.size() && edges.back() == static_cast<int64_t>(tallies.size()));
    for (const Tally& tally : tallies) {
      int64_t row;
      Require(expected[tally.key] == tally.count);
      if (tally.count > 1) map.Insert(&tally.key, 1, &row);
    }
  }
  if (examples.columns.empty()) return;
  const std::vector<Encoding> encodings = EncodingsFor(examples, step, choice, map);
  for (size_t at = 0; at < encodings.size(); ++at) examples.Column(at, encodings[at].width, examples.columns[at].value_bytes);
  RecordEncoder encoder(encodings, examples);
  std::vector<uint8_t> bytes(encoder.offsets.back());
  if (!encoder.Write(bytes.data())) return;
  std::vector<Field> fields;
  for (const Encoding& each : encodings) fields.push_back({each.value_bytes * std::max<size_t>(each.width, 1), !each.width, each.value_bytes == 4});
  const Selection records{bytes.data(), bytes.size(), encoder.offsets.data(), examples.rows};
  std::vector<std::vector<uint8_t>> items;
  std::vector<uint8_t*> columns;
  for (size_t size : MeasureColumns(fields, records, std::vector<int64_t*>(fields.size()))) columns.push_back(items.emplace_back(size).data());
  const bool fixed = std::none_of(fields.begin(), fields.end(), [](const Field& field) { return field.ragged; });
  fixed ? FillFixedColumns(fields, records, columns) : FillColumns(fields, records, columns);
}

}  // namespace

// Five bytes choose the step and the encoding, and the rest is text.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 6) return 0;
  const std::vector<char> exact(data + 5, data + size);
  const std::string_view text(exact.data(), exact.size());
  const auto kind = static_cast<Step::Kind>(data[0] % 128 % Step::kKinds);
  const size_t width = 1 + data[1] % 3;
  Step step{kind, {0}, data[2] % 4u + (kind == Step::kNumbers), data[2] & 4 ? " " : data[2] & 8 ? "|" : "::", {}, {}, {}, {}, false, (data[3] & 128) != 0};
  const char* patterns[] = {"", "ms", "%y%m%d%H", "%d %b %Y %I:%M:%S.%f %p %z", ":"};
  if (kind == Step::kTime || kind == Step::kTimePart || !(data[2] & 16)) step.pattern = patterns[data[4] % 5];
  if (kind == Step::kNanoseconds || (kind == Step::kTime && data[2] & 64)) step.pattern = data[2] & 64 ? "order" : "";
  if (kind == Step::kTimePart) step.size = data[3] % 7;
  if (data[2] & 128) step.numbers = {1, 5};
  if (kind == Step::kCross || (kind == Step::kSequence && data[2] & 16)) step.inputs.push_back(width - 1);
  if (data[2] & 32) step.keys = {1};
  if (data[2] & 64 && kind != Step::kCross) step.last_raw = 1000;
  SideTable table;
  const uint64_t keys[] = {1, 2};
  int64_t table_rows[2];
  table.rows.Insert(keys, 2, table_rows);
  Cells& joined = table.columns.emplace_back();
  joined.words = {joined.Word("a long value|b"), joined.Word(7)};
  if (data[3] & 1) joined.offsets = {0, 0, 2};
  if (data[3] & 2) table.times = {1, 1.7e9}, table.starts = {0, 1, 2};
  if (kind == Step::kJoin) {
    step.size = 1 + (data[3] & 4) / 4, step.table = {std::shared_ptr<void>(), &table};
    step.inputs.resize(step.size + !table.times.empty() + 1, width - 1);
  }
  const std::vector<uint64_t> missing(data[1] / 64 % 2, 2);
  const std::vector<Notation> notations(width, static_cast<Notation>(data[4] / 64));
  Plan plan{{step}, data[0] & 128 ? 3 : 1 + data[1] / 128, missing, (data[4] & 32) != 0, notations};
  if (data[1] & 32 && (kind == Step::kJoin || (kind <= Step::kTimePart && kind != Step::kCross && step.size < 2))) {
    plan.steps[0].is_part = kind != Step::kJoin;
    plan.steps.push_back({Step::kCross, {width - 1}, 0, " ", {}, {}, {}, {}, false, false});
  }
  const Source source{(data[1] & 4) != 0, (data[1] & 8) != 0, 40};
  const char delimiter = data[1] & 16 ? ',' : '\t';
  std::vector<Cells> split(width), arrow;
  std::vector<std::vector<char>> strings(width);
  std::vector<Cells*> columns;
  for (Cells& cells : split) columns.push_back(&cells);
  size_t rows;
  if (!SplitDelimited(text, delimiter, columns, &rows)) return 0;
  for (size_t at = 0; at < width; ++at) arrow.push_back(ThroughArrow(text, delimiter, at, &strings[at]));
  std::vector<const Cells*> others;
  for (const Cells& cells : arrow) others.push_back(&cells);
  ExtractedWriter one(rows), other(rows);
  const bool read = !Extract(plan, {columns.begin(), columns.end()}, source, &one);
  Require(read == !Extract(plan, others, source, &other) && one.words() == other.words());
  if (!read) return 0;
  EncodeAndCount(one.words(), plan.steps.back(), data[3]);
  // As a forged cache file would give them: refused, or else harmless.
  reinterpret_cast<uint8_t*>(one.words().data())[data[4] % (8 * one.words().size())] ^= data[5];
  try {
    EncodeAndCount(one.words(), plan.steps.back(), data[3]);
  } catch (const std::invalid_argument&) {
  }
  return 0;
}
