// Embedding lookups for scoring, straight from mapped tables. Reference: the op `lookup`, on export/tables.py's rows.
#pragma once

#include <cstring>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "base/simd.h"
#include "tables/bags.h"

namespace slotgraph {

// Rows as they are stored: float32, float16, or int8 with a scale for each row.
struct Layer {
  const char* values;
  const float* scales;  // may be null
  const uint64_t* ids;  // sorted; null if a row's number is its id
  uint64_t rows;
};

struct Table {
  int64_t width, value_bytes;
  uint64_t last_id;
  std::vector<Layer> layers;  // the first that has an id gives its row; only the last may lack `ids`
  std::vector<std::shared_ptr<const void>> owners;  // of each layer's memory, unless the caller keeps it alive
};

// One slot's lookup in one table, whose result goes into some columns of a matrix.
struct Read {
  const Table* table;
  int64_t ids, weights, offsets;  // among the node's inputs, or -1
  Pooling pooling;
  std::optional<uint64_t> padding;
  int64_t per_row, column;
};

// A read's ids in one request.
struct SlotRead {
  const Read* read;
  const uint64_t* ids;
  const float* weights;    // may be null
  const int64_t* offsets;  // null if each example has one row

  int64_t Start(int64_t example) const { return (offsets ? offsets[example] : example) * read->per_row; }
};

struct Found {
  const char* values;  // null for zeros
  float scale;
};

// Binary-searches for many ids at once. All the searches take each step together, so that their cache misses overlap.
inline void Search(const Layer& layer, const uint64_t* ids, int64_t count, uint64_t* places) {
  std::fill(places, places + count, 0);
  for (uint64_t left = layer.rows; left > 1; left -= left / 2) {
    const uint64_t half = left / 2;
    for (int64_t at = 0; at < count; ++at) places[at] += half * (layer.ids[places[at] + half] <= ids[at]);
  }
}

// Finds the ids' rows, and starts to fetch them.
inline void Find(const Read& read, const uint64_t* __restrict ids, int64_t count, Found* __restrict found,
                 uint64_t* __restrict places) {
  const std::vector<Layer>& layers = read.table->layers;
  const int64_t row_bytes = read.table->width * read.table->value_bytes;
  const auto row_of = [row_bytes](const Layer& layer, uint64_t row) {
    __builtin_prefetch(layer.values + row * row_bytes, 0, 2);
    return Found{layer.values + row * row_bytes, layer.scales ? layer.scales[row] : 1};
  };
  const Layer base = layers.back();
  for (int64_t at = 0; at < count; ++at) found[at] = !base.ids && ids[at] < base.rows ? row_of(base, ids[at]) : Found{};
  for (auto layer = layers.rbegin() + !base.ids; layer != layers.rend(); ++layer) {
    if (!layer->ids || !layer->rows) continue;
    Search(*layer, ids, count, places);
    for (int64_t at = 0; at < count; ++at) {
      if (layer->ids[places[at]] == ids[at]) found[at] = row_of(*layer, places[at]);
    }
  }
  for (int64_t at = 0; read.padding && at < count; ++at) {
    if (ids[at] == *read.padding) found[at] = {};
  }
}

// Converts a finite float16 to float. It avoids subnormal arithmetic, which may be slow or flushed to zero.
inline float Widened(uint16_t half) {
  const uint32_t magnitude = half & 0x7fff, normal = (magnitude << 13) + (112 << 23);
  float value;
  std::memcpy(&value, &normal, sizeof value);
  value = magnitude < 0x400 ? static_cast<int32_t>(magnitude) * 0x1p-24f : value;
  return half & 0x8000 ? -value : value;
}

// Sets out = row or, if kAdd, out += weight * row. `width` may be a compile-time constant.
template <bool kAdd, typename Value, typename Widest, typename Width>
inline void Put(Widest widest, Width width, Found row, float weight, float* __restrict out) {
  const auto* __restrict values = reinterpret_cast<const Value*>(row.values);
  if (!values) {
    if (!kAdd) std::fill(out, out + width, 0.0f);
  } else if constexpr (std::is_same_v<Value, float>) {
    ForVectors(widest, 0, width, [&](auto lanes, int64_t at) {
      if (kAdd) lanes.At(out + at) += lanes.At(values + at) * weight;
      else lanes.At(out + at) = lanes.At(values + at);
    });
  } else {
    for (int64_t at = 0; at < width; ++at) {
      const float value = std::is_same_v<Value, int8_t> ? values[at] * row.scale : Widened(values[at]);
      out[at] = kAdd ? out[at] + value * weight : value;
    }
  }
}

// Writes the vectors of examples [start, stop). `out` points at those of example 0.
template <typename Value, typename Widest, typename Width>
inline void Write(Widest widest, Width width, const SlotRead& slot, const Found* found, int64_t start, int64_t stop, float* out, int64_t stride) {
  const Pooling pooling = slot.read->pooling;
  if (pooling == Pooling::kNone) {
    for (float* row = out + start * stride; start < stop; ++start, row += stride) {
      if (slot.read->per_row == 1) Put<false, Value>(widest, width, *found++, 1, row);
      else for (int64_t at = 0; at < slot.read->per_row; ++at) Put<false, Value>(widest, width, *found++, 1, row + at * width);
    }
    return;
  }
  for (int64_t example = start; example < stop; ++example) {
    float* row = out + example * stride;
    const int64_t begin = slot.Start(example), end = slot.Start(example + 1);
    float scale = 1;
    if (pooling == Pooling::kMean) scale /= static_cast<float>(end - begin);
    if (pooling == Pooling::kSqrt) scale /= std::sqrt(static_cast<float>(end - begin));
    std::fill(row, row + width, 0.0f);
    for (int64_t at = begin; at < end; ++at) {
      Put<true, Value>(widest, width, *found++, slot.weights ? scale * slot.weights[at] : scale, row);
    }
  }
}

// Calls body(a value of the stored type, width). A row of one value or one vector then takes no loop.
template <typename Widest, typename Body>
inline void ForRowsOf(const Table& table, Widest, Body body) {
  const auto with = [&](auto value) {
    if (table.width == 1) body(value, std::integral_constant<int64_t, 1>{});
    else if (table.width == Widest::kCount) body(value, std::integral_constant<int64_t, Widest::kCount>{});
    else body(value, table.width);
  };
  table.value_bytes == 4 ? with(float{}) : table.value_bytes == 2 ? with(uint16_t{}) : with(int8_t{});
}

// Runs all the lookups, a tile of examples at a time. A tile's rows are all prefetched before the first is copied.
inline void Gather(const std::vector<SlotRead>& slots, int64_t examples, float* out, int64_t stride) {
  constexpr int64_t kTile = 32;
  std::vector<Found> found;
  std::vector<uint64_t> places;
  for (int64_t start = 0; start < examples; start += kTile) {
    const int64_t stop = std::min(start + kTile, examples);
    size_t total = 0;
    for (const SlotRead& slot : slots) total += slot.Start(stop) - slot.Start(start);
    if (total > found.size()) found.resize(total), places.resize(total);
    Found* next = found.data();
    for (const SlotRead& slot : slots) {
      const int64_t count = slot.Start(stop) - slot.Start(start);
      Find(*slot.read, slot.ids + slot.Start(start), count, next, places.data());
      next += count;
    }
    Vectorised([&](auto widest) {
      const Found* rows = found.data();
      for (const SlotRead& slot : slots) {
        ForRowsOf(*slot.read->table, widest, [&](auto value, auto width) {
          Write<decltype(value)>(widest, width, slot, rows, start, stop, out + slot.read->column, stride);
        });
        rows += slot.Start(stop) - slot.Start(start);
      }
    });
  }
}

}  // namespace slotgraph
