// Pulling rows from a table, summing their gradients, and pushing the update.
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <vector>

#include "kernels.h"
#include "parallel.h"
#include "prefetch.h"
#include "range.h"
#include "simd.h"
#include "update_rules.h"

namespace slotgraph {
namespace {

// An empty buffer stands for one that isn't there.
const float* Optional(const Floats& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

// Bag b holds the ids from offsets[b] to offsets[b + 1].
struct Bags {
  const int32_t* rows;
  const int32_t* offsets;
  const float* weights;

  float Weight(int64_t id) const { return weights ? weights[id] : 1.0f; }

  // Whether each of these bags is just one id, as in most slots of a click log.
  bool AreSingle(Range bags) const {
    int32_t others = 0;
    for (int64_t bag = bags.begin; bag < bags.end; ++bag) others |= (offsets[bag + 1] - offsets[bag]) ^ 1;
    return !weights && !others;
  }
};

// Some columns of a table's rows, and the vector for each bag that goes with them.
template <typename Float>
struct Part {
  int64_t column, width;
  Float* vectors;
};

template <int N>
using Count = std::integral_constant<int, N>;

// Calls body(lanes, vectors, column) over a row, on several vectors at a time where they fit, which keeps a
// bag's loop over its ids short.
template <typename Widest, typename Body>
void ForRuns(Widest widest, int64_t width, Body body) {
  int64_t column = 0;
  for (; column + 8 * widest.kCount <= width; column += 8 * widest.kCount) body(widest, Count<8>{}, column);
  for (; column + 2 * widest.kCount <= width; column += 2 * widest.kCount) body(widest, Count<2>{}, column);
  ForVectors(widest, column, width, [&](auto lanes, int64_t at) { body(lanes, Count<1>{}, at); });
}

// Calls body(block) on ranges of bags whose vectors stay in the first-level cache.
template <typename Float, typename Body>
void ForBlocks(Bags bags, Range all, const std::vector<Part<Float>>& parts, Body body) {
  const int64_t ids = bags.offsets[all.end] - bags.offsets[all.begin];
  const int64_t floats = (ids + all.size()) * (parts.back().column + parts.back().width - parts.front().column + 16);
  const int64_t step = 1 + all.size() * 4096 / (floats + 1);
  for (int64_t begin = all.begin; begin < all.end; begin += step) body(Range{begin, std::min(begin + step, all.end)});
}

// Calls body(lanes, run, part, column) for each run of columns, so a run is chosen outside the loop over bags.
template <typename Widest, typename Float, typename Body>
void ForPartRuns(Widest widest, const std::vector<Part<Float>>& parts, Body body) {
  for (const Part<Float> part : parts) {
    ForRuns(widest, part.width, [&](auto lanes, auto run, int64_t column) { body(lanes, run, part, column); });
  }
}

template <typename Widest>
void Pool(Widest widest, const float* table, int64_t stride, Bags bags, Range all, const std::vector<Part<float>>& parts) {
  const int64_t first = parts.front().column, span = parts.back().column + parts.back().width - first;
  const int64_t distance = PrefetchDistance(span), last_id = bags.offsets[all.end] - 1;
  const auto prefetch = [=](int64_t id) { Prefetch(table + bags.rows[std::min(id, last_id)] * stride + first, span); };
  for (int64_t id = 0; id < distance && last_id >= 0; ++id) prefetch(bags.offsets[all.begin] + id);
  ForBlocks(bags, all, parts, [&](Range block) {
    const bool single = bags.AreSingle(block);
    ForPartRuns(widest, parts, [=](auto lanes, auto run, auto part, int64_t column) {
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
    });
  });
}

ffi::Error Pull(ffi::ThreadPool pool, Floats table, Ints rows, Ints offsets, Floats weights, Ints count,
                ffi::RemainingRets outputs, Numbers columns) {
  const auto shape = outputs.get<Floats>(0).value()->dimensions();
  std::vector<Part<float>> parts;
  for (size_t at = 0; at < outputs.size(); ++at) {
    auto output = outputs.get<Floats>(at).value();
    parts.push_back({columns[at], output->dimensions()[2], output->typed_data()});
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

// Adds each bag's vector to its ids' rows of `sums`. Rows from `cleared` on have yet to be zeroed. That is
// done just ahead of their use, since positions are mostly numbered as they appear.
template <typename Widest>
void Spread(Widest widest, float* sums, int64_t stride, int64_t& cleared, Bags bags, int64_t bag_count,
            const std::vector<Part<const float>>& parts) {
  ForBlocks(bags, {0, bag_count}, parts, [&](Range block) {
    const int64_t first_id = bags.offsets[block.begin], last_id = bags.offsets[block.end];
    int32_t highest = cleared - 1;
    for (int64_t id = first_id; id < last_id; ++id) highest = std::max(highest, bags.rows[id]);
    std::fill(sums + cleared * stride, sums + (highest + 1) * stride, 0.0f);
    cleared = highest + 1;
    const bool single = bags.AreSingle(block);
    ForPartRuns(widest, parts, [=](auto lanes, auto run, auto part, int64_t column) {
      float* columns = sums + part.column + column;
      const float* input = part.vectors + block.begin * part.width + column;
      if (single) {
        for (int64_t id = first_id; id < last_id; ++id, input += part.width) {
          float* row = columns + bags.rows[id] * stride;
          for (int at = 0; at < run * lanes.kCount; at += lanes.kCount) lanes.At(row + at) += lanes.At(input + at);
        }
        return;
      }
      for (int64_t id = first_id, bag = block.begin; bag < block.end; input += part.width) {
        typename decltype(lanes)::Vector vectors[run];
        for (int at = 0; at < run; ++at) vectors[at] = lanes.At(input + at * lanes.kCount);
        for (const int64_t until = bags.offsets[++bag]; id < until; ++id) {
          float* row = columns + bags.rows[id] * stride;
          const float weight = bags.Weight(id);
          for (int at = 0; at < run; ++at) lanes.At(row + at * lanes.kCount) += weight * vectors[at];
        }
      }
    });
  });
}

// Each column's sum of squares. Several rows are taken as one, so that whole vectors fit any width.
template <typename Widest>
std::vector<float> ColumnSquares(Widest widest, const float* values, int64_t rows, int64_t width) {
  const int64_t period = std::lcm<int64_t>(width, 4 * widest.kCount);
  std::vector<float> sums(period);
  for (int64_t start = 0; start < rows * width; start += period) {
    ForVectors(widest, 0, std::min(period, rows * width - start), [&](auto lanes, int64_t at) {
      lanes.At(sums.data() + at) += lanes.At(values + start + at) * lanes.At(values + start + at);
    });
  }
  for (int64_t at = period - 1; at >= width; --at) sums[at - width] += sums[at];
  sums.resize(width);
  return sums;
}

// `pulls` holds, for each lookup: positions, offsets, weights, and a cotangent (or nothing) for each part.
ffi::Error RowGradients(Ints touched, ffi::RemainingArgs pulls, ffi::Result<Floats> gradients,
                        ffi::Result<Floats> squares, Numbers widths) {
  float* sums = gradients->typed_data();
  const int64_t stride = gradients->dimensions()[1], rows = *touched.typed_data();
  int64_t cleared = 0;
  for (size_t at = 0; at < pulls.size(); at += 3 + widths.size()) {
    const Ints offsets = pulls.get<Ints>(at + 1).value();
    const Bags bags{pulls.get<Ints>(at)->typed_data(), offsets.typed_data(), Optional(*pulls.get<Floats>(at + 2))};
    std::vector<Part<const float>> parts;
    for (size_t part = 0, column = 0; part < widths.size(); column += widths[part++]) {
      const float* cotangent = Optional(*pulls.get<Floats>(at + 3 + part));
      if (cotangent) parts.push_back({static_cast<int64_t>(column), widths[part], cotangent});
    }
    Vectorised([&](auto widest) { Spread(widest, sums, stride, cleared, bags, offsets.element_count() - 1, parts); });
  }
  if (cleared < rows) std::fill(sums + cleared * stride, sums + rows * stride, 0.0f);
  std::vector<float> columns;
  Vectorised([&](auto widest) { columns = ColumnSquares(widest, sums, rows, stride); });
  for (size_t part = 0, column = 0; part < widths.size(); column += widths[part++]) {
    squares->typed_data()[part] = std::accumulate(&columns[column], &columns[column] + widths[part], 0.0f);
  }
  return ffi::Error::Success();
}

// One trained table of a group: six numbers of the `parts` attribute, and one row of `scalars`.
struct PartUpdate {
  int64_t rule, column, width, gradient_column, slot_columns[2];
  Scalars scalars;

  // Takes in a table that follows this one everywhere and is updated alike, element by element.
  bool Absorb(const PartUpdate& next) {
    int slots = 0;
    WithRule(rule, [&](auto its_rule) { slots = its_rule.kSlots; });
    bool alike = slots >= 0 && next.rule == rule && !std::memcmp(&next.scalars, &scalars, sizeof scalars);
    alike &= next.column == column + width && next.gradient_column == gradient_column + width;
    for (int slot = 0; slot < slots; ++slot) alike &= next.slot_columns[slot] == slot_columns[slot] + width;
    if (alike) width += next.width;
    return alike;
  }
};

std::vector<PartUpdate> PartUpdates(Numbers parts, const float* scalars) {
  constexpr size_t kNumbers = offsetof(PartUpdate, scalars) / sizeof(int64_t);
  std::vector<PartUpdate> updates;
  for (size_t at = 0; at < parts.size(); at += kNumbers, scalars += sizeof(Scalars) / sizeof(float)) {
    PartUpdate part;
    std::memcpy(&part, parts.begin() + at, kNumbers * sizeof(int64_t));
    std::memcpy(&part.scalars, scalars, sizeof(Scalars));
    if (updates.empty() || !updates.back().Absorb(part)) updates.push_back(part);
  }
  return updates;
}

template <typename Rule, typename Widest>
void UpdateRow(Widest widest, const PartUpdate& part, const Scalars& scalars, float* row, const float* gradient) {
  float* weights = row + part.column;
  if constexpr (Rule::kSlots < 0) {
    LaneSum<Widest::kCount> squares;
    ForVectors(widest, 0, part.width, [&](auto lanes, int64_t at) {
      const auto value = scalars.gradient_scale * lanes.At(gradient + at) + scalars.l2 * lanes.At(weights + at);
      squares.Add(value * value);
    });
    const float rate = Rule::Rate(scalars.coefficients, squares.Total() / part.width, row[part.slot_columns[0]]);
    UpdateRow<Sgd>(widest, part, {scalars.gradient_scale, scalars.l2, {rate}}, row, gradient);
  } else {
    float* const slots[] = {row + part.slot_columns[0], row + part.slot_columns[1]};
    UpdateElements<Rule>(widest, scalars, 0, part.width, gradient, weights, slots);
  }
}

// The remaining arguments are every read of the table, which makes XLA run them first, and not copy it.
ffi::Error Push(ffi::ThreadPool pool, Floats, Ints touched, Ints count, Floats gradients, Floats scalars,
                ffi::RemainingArgs, ffi::Result<Floats> table, Numbers parts) {
  const std::vector<PartUpdate> updates = PartUpdates(parts, scalars.typed_data());
  const int32_t* rows = touched.typed_data();
  const int64_t row_count = *count.typed_data(), stride = table->dimensions()[1];
  const int64_t gradient_stride = gradients.dimensions()[1], distance = PrefetchDistance(stride);
  float* values = table->typed_data();
  ParallelRanges(pool, row_count, row_count * (stride + 16), [&](Range own) {
    const int64_t first = own.begin, last = own.end;
    const auto prefetch = [=](int64_t at) { Prefetch(values + rows[std::min(at, last - 1)] * stride, stride); };
    for (int64_t at = first; at < std::min(first + distance, last); ++at) prefetch(at);
    // Part by part, so that the rule is chosen outside the loop. The first leaves the rows in the cache.
    for (int64_t begin = first; begin < last; begin += 2 * distance) {
      for (size_t number = 0; number < updates.size(); ++number) {
        WithRule(updates[number].rule, [&](auto rule) {
          Vectorised([&](auto widest) {
            const PartUpdate part = updates[number];
            const float* gradient = gradients.typed_data() + part.gradient_column;
            for (int64_t at = begin, end = std::min(begin + 2 * distance, last); at < end; ++at) {
              if (number == 0) prefetch(at + distance);
              UpdateRow<decltype(rule)>(widest, part, part.scalars, values + rows[at] * stride,
                                        gradient + at * gradient_stride);
            }
          });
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

using ffi::Ffi, ffi::ThreadPool;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphPull, Pull,
                              Ffi::Bind().Ctx<ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Floats>()
                                  .Arg<Ints>().RemainingRets().Attr<Numbers>("columns"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphRowGradients, RowGradients,
                              Ffi::Bind().Arg<Ints>().RemainingArgs().Ret<Floats>().Ret<Floats>()
                                  .Attr<Numbers>("widths"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphPush, Push,
                              Ffi::Bind().Ctx<ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Floats>()
                                  .Arg<Floats>().RemainingArgs().Ret<Floats>().Attr<Numbers>("parts"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphReserve, Reserve, Ffi::Bind().Ret<Floats>());

}  // namespace slotgraph
