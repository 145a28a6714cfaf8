// The kernel that applies the optimizer's update to the rows that a step touched.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "base/prefetch.h"
#include "base/range.h"
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "tables/idle_rows.h"
#include "tables/row_sums.h"
#include "tables/smoothing.h"
#include "tables/update_rules.h"

namespace slotgraph {
namespace {

// One trained table of a group: six numbers of the `parts` attribute, and one row of `scalars`.
struct PartUpdate {
  int64_t rule, column, width, gradient_column, slot_columns[2];
  Scalars scalars;

  // Merges the next table into this one, if all its columns are adjacent and it has the same elementwise update.
  bool Absorb(const PartUpdate& next) {
    int slots = 0;
    WithRule(rule, [&](auto its_rule) { slots = its_rule.kSlots; });
    bool alike = slots >= 0 && next.rule == rule && !std::memcmp(&next.scalars, &scalars, sizeof scalars);
    alike &= next.column == column + width && next.gradient_column == gradient_column + width;
    for (int slot = 0; slot < slots; ++slot) alike &= next.slot_columns[slot] == slot_columns[slot] + width;
    if (alike) width += next.width;
    return alike;
  }

  bool Rests() const {
    bool rests = false;
    WithRule(rule, [&](auto its_rule) { rests = its_rule.kRests; });
    return rests && scalars.l2 == 0;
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

// A table with lazy decay or averaging: four numbers of `lazy_parts`, and two of `rates`.
struct LazyPart {
  int64_t column, width, stamp_column, average_column;  // the last is 0 where there is no average
  int32_t now;
  const Smoothing* smoothing;

  template <typename Widest>
  void CatchUp(Widest widest, float* row) const {
    const Factors factors = smoothing->After(StepsSince(row + stamp_column, now));
    Stamp(row + stamp_column, now);
    ForVectors(widest, 0, width, [&](auto lanes, int64_t at) {
      const typename decltype(lanes)::Vector weight = lanes.At(row + column + at);
      float* average = row + average_column + at;
      if (average_column) lanes.At(average) = factors.average * lanes.At(average) + factors.share * weight;
      lanes.At(row + column + at) = factors.weight * weight;
    });
  }
};

// Updates the touched rows in place. The gradients are given, or else `arguments` starts with the lookups to sum them
// from. It goes on with every read of the table, so that XLA runs those first, and doesn't copy the table.
ffi::Error Push(ffi::ThreadPool pool, Floats, Ints unique_rows, Ints count, Floats gradients, Floats scalars, Ints nows,
                ffi::RemainingArgs arguments, ffi::Result<Floats> table, Numbers parts, Numbers widths, int64_t lookup_count,
                Numbers lazy_parts, Reals rates) {
  const std::vector<PartUpdate> updates = PartUpdates(parts, scalars.typed_data());
  std::vector<std::shared_ptr<const Smoothing>> smoothings;
  std::vector<LazyPart> lazy;
  for (size_t at = 0; at < nows.element_count(); ++at) {
    const int64_t* own = lazy_parts.begin() + 4 * at;
    smoothings.push_back(Smoothing::Of(rates[2 * at], rates[2 * at + 1]));
    lazy.push_back({own[0], own[1], own[2], own[3], nows.typed_data()[at], smoothings.back().get()});
  }
  std::vector<Lookup> lookups = LookupsIn(arguments, lookup_count, widths);
  const int32_t* rows = unique_rows.typed_data();
  int64_t row_count = *count.typed_data();
  if (lazy.empty() && std::all_of(updates.begin(), updates.end(), std::mem_fn(&PartUpdate::Rests)) && AreOftenIdle(lookups)) {
    static thread_local ActiveRows room;
    const std::vector<int32_t>& active = room.Keep(lookups, rows, row_count);
    rows = active.data(), row_count = active.size();
  }
  if (!row_count) return ffi::Error::Success();
  const RowBlocks blocks(row_count, std::accumulate(widths.begin(), widths.end(), int64_t{0}));
  const float* given = Optional(gradients);
  std::optional<RowSums> sums;
  if (!given) sums.emplace(pool, lookups, widths, blocks);
  const int64_t stride = table->dimensions()[1];
  const RowPrefetcher ask_for(stride);
  const int64_t distance = ask_for.distance() / 2;
  // Narrow rows are prefetched several at a time, so that their TLB misses overlap.
  const int64_t burst = stride <= 64 ? 8 : 1;
  float* values = table->typed_data();
  ParallelRanges(pool, blocks.count(), blocks.rows * (stride + 16), [&](Range own) {
    if (!own.size()) return;
    const int64_t last = blocks[own.end - 1].end;
    const auto prefetch = [=](int64_t at) { ask_for(values + rows[std::min(at, last - 1)] * stride); };
    int64_t asked = blocks[own.begin].begin;
    float* scratch = blocks.Scratch();
    for (int64_t block = own.begin; block < own.end; ++block) {
      const Range its_rows = blocks[block];
      if (sums) Vectorised([&](auto widest) { sums->Sum(widest, block, scratch); });
      // Parts are updated in turn, so that the rule is chosen outside the loop. The first leaves the rows in the cache.
      const auto for_rows = [&](auto visit) {
        int64_t next = asked;
        for (int64_t at = its_rows.begin; at < its_rows.end; ++at) {
          if (next < at + distance) {
            for (; next < at + distance + burst - 1; ++next) prefetch(next);
          }
          visit(values + rows[at] * stride);
        }
        asked = next;
      };
      for (const LazyPart& each : lazy) {
        Vectorised([&](auto widest) { for_rows([widest, part = each](float* row) { part.CatchUp(widest, row); }); });
      }
      for (size_t number = 0; number < updates.size(); ++number) {
        WithRule(updates[number].rule, [&](auto rule) {
          Vectorised([&](auto widest) {
            const PartUpdate part = updates[number];
            const float* gradient = (given ? given + its_rows.begin * blocks.width : scratch) + part.gradient_column;
            for_rows([&](float* row) {
              UpdateRow<decltype(rule)>(widest, part, part.scalars, row, gradient);
              gradient += blocks.width;
            });
          });
        });
      }
    }
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphPush, Push,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Floats>()
                                  .Arg<Floats>().Arg<Ints>().RemainingArgs().Ret<Floats>().Attr<Numbers>("parts")
                                  .Attr<Numbers>("widths").Attr<int64_t>("lookups").Attr<Numbers>("lazy_parts")
                                  .Attr<Reals>("rates"));

}  // namespace slotgraph
