// A layer's products with embeddings, worked out once for each distinct id of each field. In a click log most fields
// repeat a few ids all through a batch, and a repeat then costs one addition for each unit.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/scratch.h"
#include "kernels/products.h"
#include "tables/bag_vectors.h"

namespace slotgraph {

// Says which fields of a layer's input are equal: those with the same position, from 0 to `distinct`.
struct Repeats {
  const int32_t* positions;  // `fields` for each row
  int64_t fields, distinct;

  bool Pay(int64_t rows, int64_t inputs, int64_t units) const {
    return fields && 3 * distinct <= rows * fields && inputs >= 8 * fields && units >= 32;
  }
};

// Numbers the distinct ids of some fields, in some rows. Each field's numbers run from its edge to the next field's.
struct FieldNumbers {
  std::vector<int32_t> codes;   // each row's number in each field
  std::vector<int32_t> firsts;  // the row in which each number first appears
  std::vector<int32_t> edges, of_position;

  // The result is valid until this thread's next call.
  static const FieldNumbers& Of(Repeats repeats, Range rows, Range fields) {
    static thread_local FieldNumbers own;
    own.of_position.assign(repeats.distinct + 1, -1);
    own.codes.resize(fields.size() * rows.size()), own.firsts.resize(own.codes.size() + 1), own.edges.assign(1, 0);
    for (int64_t field = fields.begin; field < fields.end; ++field) {
      int32_t *const numbers = own.of_position.data(), *const firsts = own.firsts.data(), *code = own.codes.data() + field - fields.begin;
      const int32_t edge = own.edges.back();
      int32_t next = edge;
      for (int64_t row = rows.begin; row < rows.end; ++row, code += fields.size()) {
        int32_t& number = numbers[std::min<uint32_t>(repeats.positions[row * repeats.fields + field], repeats.distinct)];
        const int32_t is_new = number < edge;
        firsts[next] = row;
        *code = number += (next - number) & -is_new;
        next += is_new;
      }
      own.edges.push_back(next);
    }
    return own;
  }
};

// Computes some rows of a product. Each sum adds the fields' products in order, however the rows are split.
template <typename Wide>
class RepeatedProductPart {
 public:
  RepeatedProductPart(const Product& product, Repeats repeats, Range rows)
      : product_(product), repeats_(repeats), rows_(rows), numbers_(FieldNumbers::Of(repeats, rows, {0, repeats.fields})) {}

  void Multiply() const {
    ForRuns(Wide{}, product_.columns, [&](auto lanes, auto run, int64_t column) {
      // As many fields go together as have products that fit the second-level cache.
      const int64_t most = std::max<int64_t>(kHeldFloats / (run * lanes.kCount), rows_.size());
      float* const products = ThreadScratch<Repeats>(most * run * lanes.kCount);
      for (Range fields{0, 0}; (fields.begin = fields.end) < repeats_.fields;) {
        while (fields.end < repeats_.fields && numbers_.edges[fields.end + 1] - numbers_.edges[fields.begin] <= most) ++fields.end;
        MultiplyDistinct(lanes, run, fields, column, products);
        AddUp(lanes, run, fields, column, products);
      }
    });
  }

 private:
  static constexpr int64_t kHeldFloats = 1 << 16;

  template <typename Some, typename Run>
  void MultiplyDistinct(Some lanes, Run run, Range fields, int64_t column, float* to) const {
    const int64_t width = product_.depth / repeats_.fields, stride = product_.right.down;
    for (int64_t field = fields.begin; field < fields.end; ++field) {
      const float* const weights = product_.right.values + field * width * stride + column;
      const int32_t *first = numbers_.firsts.data() + numbers_.edges[field], *const end = numbers_.firsts.data() + numbers_.edges[field + 1];
      const auto embedding = [&](const int32_t* row) { return product_.left.values + *std::min(row, end - 1) * product_.left.down + field * width; };
      for (; first < end; ++first, to += run * lanes.kCount) {
        __builtin_prefetch(embedding(first + 6));
        typename Some::Vector sums[run] = {};
        const float* const values = embedding(first);
        for (int64_t k = 0; k < width; ++k) {
#pragma GCC unroll 8
          for (int at = 0; at < run; ++at) AddProduct(lanes, sums[at], values[k], lanes.At(weights + k * stride + at * lanes.kCount));
        }
#pragma GCC unroll 8
        for (int at = 0; at < run; ++at) lanes.At(to + at * lanes.kCount) = sums[at];
      }
    }
  }

  template <typename Some, typename Run>
  void AddUp(Some lanes, Run run, Range fields, int64_t column, const float* products) const {
    const int32_t *codes = numbers_.codes.data(), edge = numbers_.edges[fields.begin];
    const bool goes_on = fields.begin || product_.adds, rectify = product_.relu && fields.end == repeats_.fields;
    for (int64_t row = rows_.begin; row < rows_.end; ++row, codes += repeats_.fields) {
      float* const result = product_.result + row * product_.columns + column;
      const float* const start = goes_on ? result : product_.bias ? product_.bias + column : nullptr;
      typename Some::Vector sums[run] = {};
#pragma GCC unroll 8
      for (int at = 0; at < run; ++at) {
        if (start) sums[at] = lanes.At(start + at * lanes.kCount);
      }
      for (int64_t field = fields.begin; field < fields.end; ++field) {
        const float* const known = products + (codes[field] - edge) * run * lanes.kCount;
#pragma GCC unroll 8
        for (int at = 0; at < run; ++at) sums[at] += lanes.At(known + at * lanes.kCount);
      }
#pragma GCC unroll 8
      for (int at = 0; at < run; ++at) {
        if (rectify) Rectify(lanes, sums[at]);
        lanes.At(result + at * lanes.kCount) = sums[at];
      }
    }
  }

  const Product product_;
  const Repeats repeats_;
  const Range rows_;
  const FieldNumbers& numbers_;
};

// Computes the gradients of a layer's embeddings and of their weights, from some rows and fields. An id's cotangents
// are summed first. So its whole gradient goes to the row where it first appears, and its other rows get zeros, which
// the table's update adds up to the same.
struct RepeatedGradients {
  const float *inputs, *weight, *cotangent;
  int64_t width, units;  // `width` is one field's
  Repeats repeats;

  // Either result may be null.
  void Compute(Range rows, Range fields, float* of_inputs, float* of_weight) const {
    const FieldNumbers& numbers = FieldNumbers::Of(repeats, rows, fields);
    const int64_t stride = repeats.fields * width;
    float *const sums = ThreadScratch<Repeats>(rows.size() * (units + width)), *const distinct = sums + rows.size() * units;
    for (int64_t row = rows.begin; of_inputs && row < rows.end; ++row) {
      std::fill_n(of_inputs + row * stride + fields.begin * width, fields.size() * width, 0.0f);
    }
    for (int64_t at = 0; at < fields.size(); ++at) {
      const int64_t column = (fields.begin + at) * width, count = numbers.edges[at + 1] - numbers.edges[at];
      const int32_t* const firsts = numbers.firsts.data() + numbers.edges[at];
      const auto move = [&](auto copy) {
        Vectorised([&](auto widest) {
          for (int64_t id = 0; id < count; ++id) {
            ForVectors(widest, 0, width, [&](auto lanes, int64_t k) { copy(lanes, distinct + id * width + k, firsts[id] * stride + column + k); });
          }
        });
      };
      SumCotangents(rows, numbers.codes.data() + at, fields.size(), numbers.edges[at], count, sums);
      if (of_weight) {
        move([&](auto lanes, float* own, int64_t place) { lanes.At(own) = lanes.At(inputs + place); });
        MultiplyAlone({{distinct, 1, width}, {sums, units, 1}, nullptr, false, of_weight + column * units, width, count, units});
      }
      if (of_inputs) {
        MultiplyAlone({{sums, units, 1}, {weight + column * units, 1, units}, nullptr, false, distinct, count, units, width});
        move([&](auto lanes, float* own, int64_t place) { lanes.At(of_inputs + place) = lanes.At(own); });
      }
    }
  }

  void SumCotangents(Range rows, const int32_t* codes, int64_t step, int32_t edge, int64_t count, float* sums) const {
    std::fill_n(sums, count * units, 0.0f);
    Vectorised([&, size = units](auto widest) {
      ForRuns(widest, size, [&](auto lanes, auto run, int64_t column) {
        const float* own = cotangent + rows.begin * size + column;
        for (const int32_t *code = codes, *end = code + rows.size() * step; code != end; code += step, own += size) {
          float* const sum = sums + (*code - edge) * size + column;
#pragma GCC unroll 8
          for (int at = 0; at < run * lanes.kCount; at += lanes.kCount) lanes.At(sum + at) += lanes.At(own + at);
        }
      });
    });
  }
};

}  // namespace slotgraph
