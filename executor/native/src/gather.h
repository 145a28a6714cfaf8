// Lookups straight from an artifact's mapped tables. executor/inference/gathering.py holds the reference.
#pragma once

#include <cstring>
#include <optional>
#include <vector>

#include "bags.h"
#include "simd.h"

namespace slotgraph {

// Rows as they are stored: float32, float16, or int8 with a scale for each row.
struct Layer {
  const char* values;
  const float* scales;  // may be null
  const uint64_t* ids;  // sorted; null if a row's number is its id
  uint64_t rows;
};

// One slot's reading of one table, into some columns of a matrix.
struct Read {
  int ids, weights;  // numbers of inputs; -1 for no weights
  Pooling pooling;
  std::optional<uint64_t> padding;
  uint64_t last_id;
  int64_t width, value_bytes;
  int matrix;
  int64_t column;
  std::vector<Layer> layers;  // the first that has an id gives its row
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

// All the searches take each step together, so that their cache misses overlap.
inline void Search(const Layer& layer, const uint64_t* ids, int64_t count, uint64_t* places) {
  std::fill(places, places + count, 0);
  for (uint64_t left = layer.rows; left > 1; left -= left / 2) {
    const uint64_t half = left / 2;
    for (int64_t at = 0; at < count; ++at) places[at] += half * (layer.ids[places[at] + half] <= ids[at]);
  }
}

// Finds the ids' rows, and starts to fetch them.
inline void Find(const Read& read, const uint64_t* ids, int64_t count, Found* found, uint64_t* places) {
  const int64_t row_bytes = read.width * read.value_bytes;
  std::fill(found, found + count, Found{nullptr, 1});
  for (const Layer& layer : read.layers) {
    if (layer.ids) Search(layer, ids, count, places);
    for (int64_t at = 0; at < count; ++at) {
      const uint64_t row = layer.ids ? places[at] : ids[at];
      if (found[at].values || row >= layer.rows || (layer.ids && layer.ids[row] != ids[at])) continue;
      if (ids[at] == read.padding) continue;
      found[at] = {layer.values + row * row_bytes, layer.scales ? layer.scales[row] : 1};
      __builtin_prefetch(found[at].values, 0, 2);
    }
  }
}

// Stored values are finite. Subnormal ones take no subnormal arithmetic, which may be slow or flushed.
inline float Widened(uint16_t half) {
  const uint32_t magnitude = half & 0x7fff, normal = (magnitude << 13) + (112 << 23);
  float value;
  std::memcpy(&value, &normal, sizeof value);
  value = magnitude < 0x400 ? static_cast<int32_t>(magnitude) * 0x1p-24f : value;
  return half & 0x8000 ? -value : value;
}

// out = weight * row or, if kAdd, out += weight * row.
template <bool kAdd, typename Widest>
inline void Put(Widest widest, const Read& read, Found row, float weight, float* __restrict out) {
  const int64_t width = read.width;
  const auto put = [](auto& target, const auto& value) { kAdd ? target += value : target = value; };
  if (!row.values) {
    if (!kAdd) std::fill(out, out + width, 0.0f);
  } else if (read.value_bytes == 4) {
    const auto* values = reinterpret_cast<const float*>(row.values);
    ForVectors(widest, 0, width, [&](auto lanes, int64_t at) {
      if (kAdd) lanes.At(out + at) += lanes.At(values + at) * weight;
      else lanes.At(out + at) = lanes.At(values + at) * weight;
    });
  } else if (read.value_bytes == 2) {
    const auto* values = reinterpret_cast<const uint16_t*>(row.values);
    for (int64_t at = 0; at < width; ++at) put(out[at], Widened(values[at]) * weight);
  } else {
    const auto* values = reinterpret_cast<const int8_t*>(row.values);
    for (int64_t at = 0; at < width; ++at) put(out[at], values[at] * row.scale * weight);
  }
}

// Writes the vectors of examples [start, stop) into a matrix whose first row is example `first`'s.
template <typename Widest>
inline void Write(Widest widest, const Read& read, const std::vector<Column>& columns, const Found* found,
                  int64_t first, int64_t start, int64_t stop, Matrix matrix) {
  const Column& ids = columns[read.ids];
  const auto* weights = read.weights < 0 ? nullptr : static_cast<const float*>(columns[read.weights].values);
  if (read.pooling == Pooling::kNone) {
    float* out = matrix.values + (ids.Row(start) - ids.Row(first)) * matrix.stride + read.column;
    for (int64_t row = ids.Row(start), end = ids.Row(stop); row < end; ++row, out += matrix.stride) {
      for (int64_t at = 0; at < ids.per_row; ++at) Put<false>(widest, read, *found++, 1, out + at * read.width);
    }
    return;
  }
  for (int64_t example = start; example < stop; ++example) {
    float* out = matrix.values + (example - first) * matrix.stride + read.column;
    const int64_t begin = ids.Start(example), end = ids.Start(example + 1);
    float scale = 1;
    if (read.pooling == Pooling::kMean) scale /= static_cast<float>(end - begin);
    if (read.pooling == Pooling::kSqrt) scale /= std::sqrt(static_cast<float>(end - begin));
    std::fill(out, out + read.width, 0.0f);
    for (int64_t at = begin; at < end; ++at) Put<true>(widest, read, *found++, weights ? scale * weights[at] : scale, out);
  }
}

// A tile of examples at a time: its rows are all on their way before the first is copied.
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
      for (int64_t at = begin; at < end; ++at) {
        if (ids[at] > read.last_id) return BadId{static_cast<size_t>(&read - reads.data()), at};
      }
      Find(read, ids + begin, end - begin, next, places.data());
      next += end - begin;
    }
    Vectorised([&](auto widest) {
      const Found* rows = found.data();
      for (const Read& read : reads) {
        Write(widest, read, columns, rows, first, start, stop, matrices[read.matrix]);
        rows += columns[read.ids].Start(stop) - columns[read.ids].Start(start);
      }
    });
  }
  return std::nullopt;
}

}  // namespace slotgraph
