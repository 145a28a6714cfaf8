// Embedding lookups for scoring, straight from an artifact's mapped tables. Reference: executor/serving/gathering.py.
#pragma once

#include <cstring>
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

// One slot's lookup in one table, whose result goes into some columns of a matrix.
struct Read {
  int ids, weights;  // indices of inputs; -1 for no weights
  Pooling pooling;
  std::optional<uint64_t> padding;
  uint64_t last_id;
  int64_t width, value_bytes;
  int matrix;
  int64_t column;
  std::vector<Layer> layers;  // the first that has an id gives its row; only the last may lack `ids`
};

// One input of a request.
struct Column {
  const void* values = nullptr;
  const int64_t* offsets = nullptr;  // null if each example has one row
  int64_t per_row = 1;

  int64_t Row(int64_t example) const { return offsets ? offsets[example] : example; }
  int64_t Start(int64_t example) const { return Row(example) * per_row; }
};

struct Matrix {
  float* values;
  int64_t stride;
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
  const int64_t row_bytes = read.width * read.value_bytes;
  const auto row_of = [row_bytes](const Layer& layer, uint64_t row) {
    __builtin_prefetch(layer.values + row * row_bytes, 0, 2);
    return Found{layer.values + row * row_bytes, layer.scales ? layer.scales[row] : 1};
  };
  const Layer base = read.layers.back();
  for (int64_t at = 0; at < count; ++at) found[at] = !base.ids && ids[at] < base.rows ? row_of(base, ids[at]) : Found{};
  for (auto layer = read.layers.rbegin(); layer != read.layers.rend(); ++layer) {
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

// Writes the vectors of examples [start, stop). `out` points at those of example `first`.
template <typename Value, typename Widest, typename Width>
inline void Write(Widest widest, Width width, Pooling pooling, Column ids, const float* weights, const Found* found,
                  int64_t first, int64_t start, int64_t stop, Matrix out) {
  if (pooling == Pooling::kNone) {
    float* row = out.values + (ids.Row(start) - ids.Row(first)) * out.stride;
    for (int64_t left = ids.Row(stop) - ids.Row(start); left; --left, row += out.stride) {
      if (ids.per_row == 1) Put<false, Value>(widest, width, *found++, 1, row);
      else for (int64_t at = 0; at < ids.per_row; ++at) Put<false, Value>(widest, width, *found++, 1, row + at * width);
    }
    return;
  }
  for (int64_t example = start; example < stop; ++example) {
    float* row = out.values + (example - first) * out.stride;
    const int64_t begin = ids.Start(example), end = ids.Start(example + 1);
    float scale = 1;
    if (pooling == Pooling::kMean) scale /= static_cast<float>(end - begin);
    if (pooling == Pooling::kSqrt) scale /= std::sqrt(static_cast<float>(end - begin));
    std::fill(row, row + width, 0.0f);
    for (int64_t at = begin; at < end; ++at) {
      Put<true, Value>(widest, width, *found++, weights ? scale * weights[at] : scale, row);
    }
  }
}

// Calls body(a value of the stored type, width). A row of one value or one vector then takes no loop.
template <typename Widest, typename Body>
inline void ForRowsOf(const Read& read, Widest, Body body) {
  const auto with = [&](auto value) {
    if (read.width == 1) body(value, std::integral_constant<int64_t, 1>{});
    else if (read.width == Widest::kCount) body(value, std::integral_constant<int64_t, Widest::kCount>{});
    else body(value, read.width);
  };
  read.value_bytes == 4 ? with(float{}) : read.value_bytes == 2 ? with(uint16_t{}) : with(int8_t{});
}

// Runs all the lookups, a tile of examples at a time. A tile's rows are all prefetched before the first is copied.
inline std::optional<BadId> Gather(const std::vector<Read>& reads, const std::vector<Column>& columns, int64_t first,
                                   int64_t last, const std::vector<Matrix>& matrices) {
  constexpr int64_t kTile = 32;
  std::vector<Found> found;
  std::vector<uint64_t> places;
  for (int64_t start = first; start < last; start += kTile) {
    const int64_t stop = std::min(start + kTile, last);
    size_t total = 0;
    for (const Read& read : reads) total += columns[read.ids].Start(stop) - columns[read.ids].Start(start);
    if (total > found.size()) found.resize(total), places.resize(total);
    Found* next = found.data();
    for (const Read& read : reads) {
      const int64_t begin = columns[read.ids].Start(start), end = columns[read.ids].Start(stop);
      const auto* ids = static_cast<const uint64_t*>(columns[read.ids].values);
      const auto* bad = std::find_if(ids + begin, ids + end, [last = read.last_id](uint64_t id) { return id > last; });
      if (bad != ids + end) return BadId{static_cast<size_t>(&read - reads.data()), bad - ids};
      Find(read, ids + begin, end - begin, next, places.data());
      next += end - begin;
    }
    Vectorised([&](auto widest) {
      const Found* rows = found.data();
      for (const Read& read : reads) {
        const auto* weights = static_cast<const float*>(read.weights < 0 ? nullptr : columns[read.weights].values);
        const Matrix out{matrices[read.matrix].values + read.column, matrices[read.matrix].stride};
        ForRowsOf(read, widest, [&](auto value, auto width) {
          Write<decltype(value)>(widest, width, read.pooling, columns[read.ids], weights, rows, first, start, stop, out);
        });
        rows += columns[read.ids].Start(stop) - columns[read.ids].Start(start);
      }
    });
  }
  return std::nullopt;
}

}  // namespace slotgraph
