// Kernels that allocate a table, pool its rows for a lookup, and compute their lazy decay.
#include <algorithm>
#include <vector>

#include "base/prefetch.h"
#include "base/range.h"
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "tables/bag_vectors.h"
#include "tables/smoothing.h"

namespace slotgraph {
namespace {

// Calls body(block) on ranges of bags whose vectors stay in the first-level cache.
template <typename Body>
void ForBlocks(Bags bags, Range all, const std::vector<Part<float>>& parts, Body body) {
  const int64_t ids = bags.offsets[all.end] - bags.offsets[all.begin];
  const int64_t floats = (ids + all.size()) * (parts.back().column + parts.back().width - parts.front().column + 16);
  const int64_t step = 1 + all.size() * 4096 / (floats + 1);
  for (int64_t begin = all.begin; begin < all.end; begin += step) body(Range{begin, std::min(begin + step, all.end)});
}

template <typename Widest>
void Pool(Widest widest, const float* table, int64_t stride, Bags bags, Range all, const std::vector<Part<float>>& parts) {
  const int64_t first = parts.front().column, span = parts.back().column + parts.back().width - first;
  const RowPrefetcher ask_for(span);
  const int64_t distance = ask_for.distance(), last_id = bags.offsets[all.end] - 1;
  const auto prefetch = [=](int64_t id) { ask_for(table + bags.rows[std::min(id, last_id)] * stride + first); };
  for (int64_t id = 0; id < distance && last_id >= 0; ++id) prefetch(bags.offsets[all.begin] + id);
  ForBlocks(bags, all, parts, [&](Range block) {
    const bool single = AreSingle(bags, block);
    const auto pool_run = [=](auto lanes, auto run, Part<float> part, int64_t column) {
      const float* columns = table + part.column + column;
      const bool leading = part.column + column == first;
      float* output = part.vectors + block.begin * part.width + column;
      int64_t id = bags.offsets[block.begin];
      if (single) {
        for (const int64_t until = id + block.size(); id < until; ++id, output += part.width) {
          if (leading) prefetch(id + distance);
          const float* values = columns + bags.rows[id] * stride;
          for (int at = 0; at < run * lanes.kCount; at += lanes.kCount) lanes.At(output + at) = lanes.At(values + at);
        }
        return;
      }
      for (int64_t bag = block.begin; bag < block.end; output += part.width) {
        typename decltype(lanes)::Vector sums[run] = {};
        for (const int64_t until = bags.offsets[++bag]; id < until; ++id) {
          if (leading) prefetch(id + distance);
          const float* values = columns + bags.rows[id] * stride;
          const float weight = bags.Weight(id);
          for (int at = 0; at < run; ++at) sums[at] += weight * lanes.At(values + at * lanes.kCount);
        }
        for (int at = 0; at < run; ++at) lanes.At(output + at * lanes.kCount) = sums[at];
      }
    };
    for (const Part<float>& part : parts) {
      ForRuns(widest, part.width, [&](auto lanes, auto run, int64_t column) { pool_run(lanes, run, part, column); });
    }
  });
}

ffi::Error Pull(ffi::ThreadPool pool, Floats table, Ints rows, Ints offsets, Floats weights, Ints count,
                ffi::RemainingRets outputs, Numbers columns) {
  const auto shape = outputs.get<Floats>(0).value()->dimensions();
  std::vector<Part<float>> parts;
  for (size_t at = 0; at < outputs.size(); ++at) {
    auto output = outputs.get<Floats>(at).value();
    parts.push_back({columns[at], output->dimensions()[2], ToFill(*output)});
  }
  const int64_t capacity = shape[0], per_row = shape[1], real = std::max(*count.typed_data(), 1);
  const Bags bags{rows.typed_data(), offsets.typed_data(), Optional(weights)};
  const int64_t stride = table.dimensions()[1], floats_read = bags.offsets[real * per_row] * (parts[0].width + 16);
  ParallelRanges(pool, real * per_row, floats_read, [&](Range own) {
    Vectorised([&](auto widest) { Pool(widest, table.typed_data(), stride, bags, own, parts); });
  });
  for (const auto& part : parts) {
    const int64_t floats = per_row * part.width;
    for (int64_t row = real; row < capacity; ++row) std::copy_n(part.vectors, floats, part.vectors + row * floats);
  }
  return ffi::Error::Success();
}

ffi::Error Decays(ffi::ThreadPool pool, Floats table, Ints rows, Ints now, ffi::Result<Floats> decays, int64_t stamp_column,
                  Reals rates) {
  const auto smoothing = Smoothing::Of(rates[0], rates[1]);
  const int64_t stride = table.dimensions()[1], last = table.dimensions()[0] - 1, size = rows.element_count();
  ParallelRanges(pool, size, size * 16, [&](Range own) {
    const float* stamps = table.typed_data() + stamp_column;
    const int32_t *ids = rows.typed_data(), steps = *now.typed_data();
    float* left = decays->typed_data();
    for (int64_t at = own.begin; at < own.end; ++at) {
      left[at] = smoothing->After(StepsSince(stamps + std::clamp<int64_t>(ids[at], 0, last) * stride, steps)).weight;
    }
  });
  return ffi::Error::Success();
}

// Leaves a new table's memory untouched, so that only the rows in use take any.
ffi::Error Reserve(ffi::Result<Floats>) { return ffi::Error::Success(); }

}  // namespace

using ffi::Ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphPull, Pull,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Floats>()
                                  .Arg<Ints>().RemainingRets().Attr<Numbers>("columns"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphDecays, Decays,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Ret<Floats>()
                                  .Attr<int64_t>("stamp_column").Attr<Reals>("rates"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphReserve, Reserve, Ffi::Bind().Ret<Floats>());

}  // namespace slotgraph
