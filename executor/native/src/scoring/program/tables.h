// Reads a model's tables, and lays a delta's changed rows over an earlier version's.
#pragma once

#include <map>

#include "base/description.h"
#include "scoring/program/gather.h"

namespace slotgraph {

using Tables = std::map<std::string, Table>;

inline Layer ReadLayer(Part described, const Table& table) {
  const Span<char> values = described("values").Array<char>();
  const size_t row_bytes = table.width * table.value_bytes, rows = values.size / row_bytes;
  Expect(values.size == rows * row_bytes && (!rows || reinterpret_cast<uintptr_t>(values.data) % table.value_bytes == 0), "a table is cut short");
  const bool has_ids = !described("ids").is_null();
  return {values.data, described("scales").Array<float>(table.value_bytes == 1 ? rows : 0).data, described("ids").Array<uint64_t>(has_ids ? rows : 0).data, rows};
}

// Merges two layers of changed rows into memory, so that a lookup costs the same however many deltas there have been.
inline void MergeFirstLayers(Table& table) {
  struct Rows {
    std::vector<char> values;
    std::vector<float> scales;
    std::vector<uint64_t> ids;
  };
  const auto merged = std::make_shared<Rows>();
  const Layer newer = table.layers[0], older = table.layers[1];
  const size_t row_bytes = table.width * table.value_bytes;
  for (uint64_t first = 0, second = 0; first < newer.rows || second < older.rows;) {
    const bool is_newer = second == older.rows || (first < newer.rows && newer.ids[first] <= older.ids[second]);
    const Layer& from = is_newer ? newer : older;
    const uint64_t row = is_newer ? first++ : second++;
    second += is_newer && second < older.rows && older.ids[second] == from.ids[row];
    merged->ids.push_back(from.ids[row]);
    merged->values.insert(merged->values.end(), from.values + row * row_bytes, from.values + (row + 1) * row_bytes);
    if (table.value_bytes == 1) merged->scales.push_back(from.scales[row]);
  }
  table.layers.erase(table.layers.begin()), table.owners.erase(table.owners.begin());
  table.layers[0] = {merged->values.data(), merged->scales.data(), merged->ids.data(), merged->ids.size()};
  table.owners[0] = merged;
}

// `owner` keeps the description's arrays alive. A table that is marked as a patch lies over the `earlier` one.
inline Tables ReadTables(Part described, const std::shared_ptr<const void>& owner, const Tables* earlier) {
  Tables tables;
  for (const Part each : described.Items()) {
    Table table{static_cast<int64_t>(each("width").Below(1 << 24)), each("value_bytes"), each("last_id"), {}, {}};
    Expect(table.width && (table.value_bytes == 1 || table.value_bytes == 2 || table.value_bytes == 4), "a table has no precision");
    for (const Part layer : each("layers").Items()) table.layers.push_back(ReadLayer(layer, table)), table.owners.push_back(owner);
    if (each("is_patch")) {
      Expect(earlier && earlier->count(each("name")), "a delta changes a table that its base lacks");
      const Table& under = earlier->at(each("name"));
      Expect(under.width == table.width && under.value_bytes == table.value_bytes, "a delta does not fit its base");
      table.layers.insert(table.layers.end(), under.layers.begin(), under.layers.end());
      table.owners.insert(table.owners.end(), under.owners.begin(), under.owners.end());
    }
    const auto is_listed = [](const Layer& layer) { return layer.ids || !layer.rows; };
    Expect(!table.layers.empty() && std::all_of(table.layers.begin(), table.layers.end() - 1, is_listed), "changed rows lack their ids");
    while (table.layers.size() > 2) MergeFirstLayers(table);
    tables[each("name")] = std::move(table);
  }
  return tables;
}

}  // namespace slotgraph
