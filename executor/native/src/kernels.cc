#include "kernels.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "simd.h"
#include "update_rules.h"

namespace slotgraph {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Numbers = ffi::Span<const int64_t>;

// An empty buffer stands for one that isn't there.
const float* Optional(const Floats& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

// Bag b holds the ids from offsets[b] to offsets[b + 1].
struct Bags {
  const int32_t* rows;
  const int32_t* offsets;
  const float* weights;

  float Weight(int64_t id) const { return weights ? weights[id] : 1.0f; }
};

// Some columns of a table's rows, and the vector for each bag that goes with them.
template <typename Float>
struct Part {
  int64_t column, width;
  Float* vectors;
};

void Pool(const float* table, int64_t stride, Bags bags, int64_t bag_count, const std::vector<Part<float>>& parts) {
  const int64_t first = parts.front().column, span = parts.back().column + parts.back().width - first;
  const int64_t distance = PrefetchDistance(span), id_count = bags.offsets[bag_count];
  int64_t prefetched = 0;
  for (int64_t bag = 0; bag < bag_count; ++bag) {
    const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
    for (const int64_t until = std::min(end + distance, id_count); prefetched < until; ++prefetched) {
      Prefetch(table + bags.rows[prefetched] * stride + first, span);
    }
    for (const auto& part : parts) {
      ForChunks<64>(part.width, [&](auto lanes, int64_t column) {
        float sums[lanes] = {};
        for (int64_t id = begin; id < end; ++id) {
          const float* values = table + bags.rows[id] * stride + part.column + column;
          const float weight = bags.Weight(id);
          for (int lane = 0; lane < lanes; ++lane) sums[lane] += weight * values[lane];
        }
        std::memcpy(part.vectors + bag * part.width + column, sums, sizeof sums);
      });
    }
  }
}

ffi::Error Pull(Floats table, Ints rows, Ints offsets, Floats weights, Ints count, ffi::RemainingRets outputs,
                Numbers columns) {
  const auto shape = outputs.get<Floats>(0).value()->dimensions();
  std::vector<Part<float>> parts;
  for (size_t at = 0; at < outputs.size(); ++at) {
    auto output = outputs.get<Floats>(at).value();
    parts.push_back({columns[at], output->dimensions()[2], output->typed_data()});
  }
  const int64_t capacity = shape[0], per_row = shape[1], real = std::max(*count.typed_data(), 1);
  const Bags bags{rows.typed_data(), offsets.typed_data(), Optional(weights)};
  Vectorised([&] { Pool(table.typed_data(), table.dimensions()[1], bags, real * per_row, parts); });
  for (const auto& part : parts) {
    const int64_t floats = per_row * part.width;
    for (int64_t row = real; row < capacity; ++row) std::copy_n(part.vectors, floats, part.vectors + row * floats);
  }
  return ffi::Error::Success();
}

void Spread(float* gradients, int64_t stride, Bags bags, int64_t bag_count,
            const std::vector<Part<const float>>& parts) {
  for (int64_t bag = 0; bag < bag_count; ++bag) {
    const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
    for (const auto& part : parts) {
      ForChunks<64>(part.width, [&](auto lanes, int64_t column) {
        float vector[lanes];
        std::memcpy(vector, part.vectors + bag * part.width + column, sizeof vector);
        for (int64_t id = begin; id < end; ++id) {
          float* sums = gradients + bags.rows[id] * stride + part.column + column;
          const float weight = bags.Weight(id);
          for (int lane = 0; lane < lanes; ++lane) sums[lane] += weight * vector[lane];
        }
      });
    }
  }
}

float SumOfSquares(const float* values, int64_t stride, int64_t rows, int64_t width) {
  LaneSums sums;
  for (int64_t row = 0; row < rows; ++row, values += stride) {
    ForChunks(width, [&](auto lanes, int64_t column) {
      for (int lane = 0; lane < lanes; ++lane) sums.lanes[lane] += values[column + lane] * values[column + lane];
    });
  }
  return sums.Total();
}

// `pulls` holds, for each lookup: positions, offsets, weights, and a cotangent (or nothing) for each part.
ffi::Error RowGradients(Ints touched, ffi::RemainingArgs pulls, ffi::Result<Floats> gradients,
                        ffi::Result<Floats> squares, Numbers widths) {
  float* sums = gradients->typed_data();
  const int64_t stride = gradients->dimensions()[1], rows = *touched.typed_data();
  std::fill_n(sums, rows * stride, 0.0f);
  for (size_t at = 0; at < pulls.size(); at += 3 + widths.size()) {
    const Ints offsets = pulls.get<Ints>(at + 1).value();
    const Bags bags{pulls.get<Ints>(at)->typed_data(), offsets.typed_data(), Optional(*pulls.get<Floats>(at + 2))};
    std::vector<Part<const float>> parts;
    for (size_t part = 0, column = 0; part < widths.size(); column += widths[part++]) {
      const float* cotangent = Optional(*pulls.get<Floats>(at + 3 + part));
      if (cotangent) parts.push_back({static_cast<int64_t>(column), widths[part], cotangent});
    }
    Vectorised([&] { Spread(sums, stride, bags, offsets.element_count() - 1, parts); });
  }
  for (size_t part = 0, column = 0; part < widths.size(); column += widths[part++]) {
    Vectorised([&] { squares->typed_data()[part] = SumOfSquares(sums + column, stride, rows, widths[part]); });
  }
  return ffi::Error::Success();
}

// One trained table of a group: six numbers of the `parts` attribute, and one row of `scalars`.
struct PartUpdate {
  int64_t rule, column, width, gradient_column, slot_columns[2];
};

struct Scalars {
  float gradient_scale, l2, coefficients[6];

  float Gradient(float raw, float weight) const { return gradient_scale * raw + l2 * weight; }
};

template <typename Rule>
void UpdateRow(const PartUpdate& part, const Scalars scalars, float* row, const float* gradient) {
  float* weights = row + part.column;
  if constexpr (Rule::kSlots < 0) {
    LaneSums squares;
    ForChunks(part.width, [&](auto lanes, int64_t column) {
      for (int lane = 0; lane < lanes; ++lane) {
        const float value = scalars.Gradient(gradient[column + lane], weights[column + lane]);
        squares.lanes[lane] += value * value;
      }
    });
    const float rate = Rule::Rate(scalars.coefficients, squares.Total() / part.width, row[part.slot_columns[0]]);
    UpdateRow<Sgd>(part, {scalars.gradient_scale, scalars.l2, {rate}}, row, gradient);
  } else {
    ForChunks(part.width, [&](auto lanes, int64_t column) {
      // Local copies tell the compiler that nothing overlaps.
      float raw[lanes], weight[lanes], slots[2][lanes];
      std::memcpy(raw, gradient + column, sizeof raw);
      std::memcpy(weight, weights + column, sizeof raw);
      for (int at = 0; at < Rule::kSlots; ++at) std::memcpy(slots[at], row + part.slot_columns[at] + column, sizeof raw);
      for (int lane = 0; lane < lanes; ++lane) {
        const float value = scalars.Gradient(raw[lane], weight[lane]);
        Rule::Apply(scalars.coefficients, value, weight[lane], slots[0][lane], slots[1][lane]);
      }
      std::memcpy(weights + column, weight, sizeof raw);
      for (int at = 0; at < Rule::kSlots; ++at) std::memcpy(row + part.slot_columns[at] + column, slots[at], sizeof raw);
    });
  }
}

// The remaining arguments are every read of the table, which makes XLA run them first, and not copy it.
ffi::Error Push(Floats, Ints touched, Ints count, Floats gradients, Floats scalars, ffi::RemainingArgs,
                ffi::Result<Floats> table, Numbers parts) {
  std::vector<PartUpdate> updates(parts.size() * sizeof(int64_t) / sizeof(PartUpdate));
  std::vector<Scalars> their_scalars(updates.size());
  std::memcpy(updates.data(), parts.begin(), updates.size() * sizeof(PartUpdate));
  std::memcpy(their_scalars.data(), scalars.typed_data(), updates.size() * sizeof(Scalars));
  const int32_t* rows = touched.typed_data();
  const int64_t row_count = *count.typed_data(), stride = table->dimensions()[1];
  const int64_t gradient_stride = gradients.dimensions()[1], distance = PrefetchDistance(stride);
  float* values = table->typed_data();
  Vectorised([&] {
    for (int64_t at = 0; at < row_count; ++at) {
      if (at + distance < row_count) Prefetch(values + rows[at + distance] * stride, stride);
      const float* gradient = gradients.typed_data() + at * gradient_stride;
      for (size_t part = 0; part < updates.size(); ++part) {
        const PartUpdate& update = updates[part];
        ForEachRule([&](int number, auto rule) {
          if (number != update.rule) return;
          UpdateRow<decltype(rule)>(update, their_scalars[part], values + rows[at] * stride,
                                    gradient + update.gradient_column);
        });
      }
    }
  });
  return ffi::Error::Success();
}

// Leaves a new table's memory untouched, so that huge pages can back it. Random reads need far fewer
// address translations then.
ffi::Error Reserve(ffi::Result<Floats> table) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(table->typed_data());
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (start + table->size_bytes()) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  return ffi::Error::Success();
}

}  // namespace
}  // namespace slotgraph

using slotgraph::Floats, slotgraph::Ints, slotgraph::Numbers;
using xla::ffi::Ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphPull, slotgraph::Pull,
                              Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Ints>()
                                  .RemainingRets().Attr<Numbers>("columns"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphRowGradients, slotgraph::RowGradients,
                              Ffi::Bind().Arg<Ints>().RemainingArgs().Ret<Floats>().Ret<Floats>()
                                  .Attr<Numbers>("widths"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphPush, slotgraph::Push,
                              Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Floats>()
                                  .RemainingArgs().Ret<Floats>().Attr<Numbers>("parts"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphReserve, slotgraph::Reserve, Ffi::Bind().Ret<Floats>());
