// Pulling rows from a table, summing their gradients, and pushing the update.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels.h"
#include "parallel.h"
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
};

// Some columns of a table's rows, and the vector for each bag that goes with them.
template <typename Float>
struct Part {
  int64_t column, width;
  Float* vectors;
};

// Calls body(lanes, vectors, column) over a row, on four vectors at a time where they fit, which keeps a
// bag's loop over its ids short.
template <typename Widest, typename Body>
void ForRuns(Widest widest, int64_t width, Body body) {
  int64_t column = 0;
  for (; column + 4 * widest.kCount <= width; column += 4 * widest.kCount) body(widest, Lanes<4>{}, column);
  ForVectors(widest, column, width, [&](auto lanes, int64_t at) { body(lanes, Lanes<1>{}, at); });
}

// Calls body(lanes, run, part, column, begin, end) for each run of columns, on blocks of bags whose vectors
// stay in the first-level cache. So the choice of a run is made outside the loop over bags.
template <typename Widest, typename Float, typename Body>
void ForBlocks(Widest widest, Bags bags, int64_t first_bag, int64_t last_bag, const std::vector<Part<Float>>& parts,
               Body body) {
  const int64_t ids = bags.offsets[last_bag] - bags.offsets[first_bag], count = last_bag - first_bag;
  const int64_t floats = (ids + count) * (parts.back().column + parts.back().width - parts.front().column + 16);
  const int64_t step = 1 + count * 4096 / (floats + 1);
  for (int64_t begin = first_bag; begin < last_bag; begin += step) {
    for (const Part<Float>& part : parts) {
      ForRuns(widest, part.width, [&](auto lanes, auto run, int64_t column) {
        body(lanes, run, part, column, begin, std::min(begin + step, last_bag));
      });
    }
  }
}

template <typename Widest>
void Pool(Widest widest, const float* table, int64_t stride, Bags bags, int64_t first_bag, int64_t last_bag,
          const std::vector<Part<float>>& parts) {
  const int64_t first = parts.front().column, span = parts.back().column + parts.back().width - first;
  const int64_t distance = PrefetchDistance(span), last_id = bags.offsets[last_bag] - 1;
  const auto prefetch = [=](int64_t id) { Prefetch(table + bags.rows[std::min(id, last_id)] * stride + first, span); };
  for (int64_t id = 0; id < distance && last_id >= 0; ++id) prefetch(bags.offsets[first_bag] + id);
  ForBlocks(widest, bags, first_bag, last_bag, parts,
            [=](auto lanes, auto run, auto part, int64_t column, int64_t bag, int64_t end) {
    const float* columns = table + part.column + column;
    const bool leading = part.column + column == first;
    float* output = part.vectors + bag * part.width + column;
    for (int64_t id = bags.offsets[bag]; bag < end; output += part.width) {
      typename decltype(lanes)::Vector sums[run.kCount] = {};
      for (const int64_t until = bags.offsets[++bag]; id < until; ++id) {
        if (leading) prefetch(id + distance);
        const float* values = columns + bags.rows[id] * stride;
        const float weight = bags.Weight(id);
        for (int at = 0; at < run.kCount; ++at) sums[at] += weight * lanes.At(values + at * lanes.kCount);
      }
      for (int at = 0; at < run.kCount; ++at) lanes.At(output + at * lanes.kCount) = sums[at];
    }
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
  ParallelRanges(pool, real * per_row, floats_read, [&](int64_t first, int64_t last) {
    Vectorised([&](auto widest) { Pool(widest, table.typed_data(), stride, bags, first, last, parts); });
  });
  for (const auto& part : parts) {
    const int64_t floats = per_row * part.width;
    for (int64_t row = real; row < capacity; ++row) std::copy_n(part.vectors, floats, part.vectors + row * floats);
  }
  return ffi::Error::Success();
}

template <typename Widest>
void Spread(Widest widest, float* gradients, int64_t stride, Bags bags, int64_t bag_count,
            const std::vector<Part<const float>>& parts) {
  ForBlocks(widest, bags, 0, bag_count, parts,
            [=](auto lanes, auto run, auto part, int64_t column, int64_t bag, int64_t end) {
    float* columns = gradients + part.column + column;
    const float* input = part.vectors + bag * part.width + column;
    for (int64_t id = bags.offsets[bag]; bag < end; input += part.width) {
      typename decltype(lanes)::Vector vectors[run.kCount];
      for (int at = 0; at < run.kCount; ++at) vectors[at] = lanes.At(input + at * lanes.kCount);
      for (const int64_t until = bags.offsets[++bag]; id < until; ++id) {
        float* sums = columns + bags.rows[id] * stride;
        const float weight = bags.Weight(id);
        for (int at = 0; at < run.kCount; ++at) lanes.At(sums + at * lanes.kCount) += weight * vectors[at];
      }
    }
  });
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
    Vectorised([&](auto widest) { Spread(widest, sums, stride, bags, offsets.element_count() - 1, parts); });
  }
  for (size_t part = 0, column = 0; part < widths.size(); column += widths[part++]) {
    Vectorised([&](auto widest) {
      squares->typed_data()[part] = SumOfSquares(widest, sums + column, stride, rows, widths[part]);
    });
  }
  return ffi::Error::Success();
}

// One trained table of a group: six numbers of the `parts` attribute, and one row of `scalars`.
struct PartUpdate {
  int64_t rule, column, width, gradient_column, slot_columns[2];
};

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
  std::vector<PartUpdate> updates(parts.size() * sizeof(int64_t) / sizeof(PartUpdate));
  std::vector<Scalars> their_scalars(updates.size());
  std::memcpy(updates.data(), parts.begin(), updates.size() * sizeof(PartUpdate));
  std::memcpy(their_scalars.data(), scalars.typed_data(), updates.size() * sizeof(Scalars));
  const int32_t* rows = touched.typed_data();
  const int64_t row_count = *count.typed_data(), stride = table->dimensions()[1];
  const int64_t gradient_stride = gradients.dimensions()[1], distance = PrefetchDistance(stride);
  float* values = table->typed_data();
  ParallelRanges(pool, row_count, row_count * (stride + 16), [&](int64_t first, int64_t last) {
    // Part by part, so that the rule is chosen outside the loop. The first leaves the rows in the cache.
    for (size_t number = 0; number < updates.size(); ++number) {
      WithRule(updates[number].rule, [&](auto rule) {
        Vectorised([&](auto widest) {
          const PartUpdate part = updates[number];
          const Scalars its_scalars = their_scalars[number];
          const float* gradient = gradients.typed_data() + part.gradient_column;
          for (int64_t at = first; at < last; ++at) {
            if (number == 0 && at + distance < last) Prefetch(values + rows[at + distance] * stride, stride);
            UpdateRow<decltype(rule)>(widest, part, its_scalars, values + rows[at] * stride,
                                      gradient + at * gradient_stride);
          }
        });
      });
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
