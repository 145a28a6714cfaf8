// A libFuzzer target for the text parsers, records and the id map. `run` beside it builds and starts it.
#include <algorithm>
#include <cstdlib>
#include <string>

#include "base/id_map.h"
#include "features/records.h"
#include "text/text_lines.h"
#include "text/text_tokens.h"

using namespace slotgraph;

namespace {

void Require(bool holds) {
  if (!holds) std::abort();
}

void CheckOffsets(const std::vector<int64_t>& offsets, size_t rows, size_t values) {
  Require(offsets.size() == rows + 1 && offsets[0] == 0 && offsets.back() == static_cast<int64_t>(values));
  for (size_t i = 0; i < rows; ++i) Require(offsets[i] <= offsets[i + 1]);
}

// Records that are unpacked and packed again are the same bytes.
void CheckRoundTrip(const std::vector<Field>& fields, const std::vector<uint8_t>& bytes,
                    const std::vector<int64_t>& starts) {
  Selection records{bytes.data(), bytes.size(), starts.data(), starts.size() - 1};
  std::vector<std::vector<int64_t>> offsets(fields.size(), starts);
  std::vector<std::vector<uint8_t>> items;
  std::vector<int64_t*> offset_data;
  std::vector<uint8_t*> item_data;
  std::vector<ColumnView> columns;
  for (size_t f = 0; f < fields.size(); ++f)
    offset_data.push_back(fields[f].ragged ? offsets[f].data() : nullptr);
  for (size_t size : MeasureColumns(fields, records, offset_data)) items.emplace_back(size);
  for (size_t f = 0; f < fields.size(); ++f) {
    item_data.push_back(items[f].data());
    columns.push_back({item_data[f], offset_data[f]});
  }
  FillColumns(fields, records, item_data);
  std::vector<uint8_t> packed(bytes.size());
  std::vector<int64_t> packed_starts(starts.size());
  Pack(fields, columns, records.rows, packed.data(), packed_starts.data());
  Require(packed == bytes && packed_starts == starts);
}

// Each byte of `shape` declares a slot.
void FuzzMultiSlot(std::string_view shape, std::string_view text, const Limits& limits) {
  std::vector<Slot> slots;
  for (unsigned char c : shape)
    slots.push_back({static_cast<Kind>(c % 5), size_t{1} + c / 5 % 2, c / 10 % 2 == 0});
  std::vector<uint8_t> bytes(MaxRecordBytes(text.size()));
  std::vector<int64_t> starts;
  size_t rows = ParseMultiSlot(text, slots, limits, bytes.data(), starts).good.size();
  bytes.resize(starts.back());
  std::vector<Field> fields;
  for (const Slot& slot : slots) {
    Require(slot.first_negative < static_cast<int64_t>(rows) && slot.first_huge < static_cast<int64_t>(rows));
    size_t value_bytes = slot.kind == Kind::kFloat ? 4 : slot.kind == Kind::kBool ? 1 : 8;
    fields.push_back(slot.kind == Kind::kText ? Field{1, true}
                                              : Field{slot.width * value_bytes, slot.ragged});
  }
  CheckRoundTrip(fields, bytes, starts);
  // The shortcuts for common tokens need single spaces, so tabs check them against the general path.
  if (std::any_of(slots.begin(), slots.end(), [](const Slot& slot) { return slot.kind == Kind::kText; }))
    return;
  std::vector<char> tabbed(text.begin(), text.end());
  std::replace(tabbed.begin(), tabbed.end(), ' ', '\t');
  std::vector<uint8_t> again(MaxRecordBytes(text.size()));
  ParseMultiSlot({tabbed.data(), tabbed.size()}, slots, limits, again.data(), starts);
  again.resize(starts.back());
  Require(again == bytes);
}

void FuzzTagged(Layout layout, std::string_view text, const Limits& limits) {
  std::vector<Tagged> slots;
  size_t rows = ParseTagged(text, layout, slots, limits).good.size();
  Require(slots.size() <= limits.tags);
  IdMap map;
  for (const Tagged& slot : slots) {
    CheckOffsets(slot.offsets, rows, slot.values.size());
    Require(slot.weights.size() == 0 || slot.weights.size() == slot.values.size());
    for (size_t i = 0; i < slot.values.size(); ++i) {
      std::string cell(slot.values.bytes.begin() + slot.values.offsets[i],
                       slot.values.bytes.begin() + slot.values.offsets[i + 1]);
      uint64_t key;
      int64_t added, found;
      CellKey(cell, &key);
      map.Insert(&key, 1, &added);
      map.Find(&key, 1, &found);
      Require(added == found && map.keys()[found] == key);
    }
  }
}

void FuzzToken(std::string_view token) {
  double value;
  uint64_t key, magnitude;
  bool negative;
  if (ReadReal(token, &value) && token.find_first_of("0123456789") != std::string_view::npos) {
    Require(value == std::strtod(std::string(token).c_str(), nullptr));
  }
  CellNumber(token, &value);
  Status status = CellKey(token, &key);
  if (ReadWhole(token, &magnitude, &negative) && !negative) Require(status == kNumber && key == magnitude);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 5) return 0;
  std::string_view input(reinterpret_cast<const char*>(data), size), text = input.substr(5);
  Limits limits{size_t{4} << data[0] % 8, size_t{2} << data[0] / 8 % 4, data[0] / 32u};
  FuzzMultiSlot(input.substr(2, 1 + data[1] % 3), text, limits);
  FuzzTagged(static_cast<Layout>(data[1] / 3 % 6), text, limits);
  FuzzToken(text);
  return 0;
}
