// Sums the gradients of the rows that a step touched, a block of rows at a time. Blocks can be summed on any thread,
// and each just before it is used, so that it is still in the first-level cache.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/prefetch.h"
#include "base/range.h"
#include "base/scratch.h"
#include "kernels/parallel.h"
#include "tables/bag_vectors.h"

namespace slotgraph {

// Bags of positions among the touched rows, with their cotangents.
struct Lookup {
  Bags bags;
  int64_t bag_count;
  std::vector<Part<const float>> parts;

  int64_t Ids() const { return bags.offsets[bag_count]; }

  const float* CotangentAt(int64_t column) const {
    const auto part = std::find_if(parts.begin(), parts.end(), [=](const auto& each) { return each.column == column; });
    return part == parts.end() ? nullptr : part->vectors;
  }
};

// Reads `count` lookups. For each, `arguments` holds positions, offsets, weights, and for each part a cotangent or an
// empty buffer.
inline std::vector<Lookup> LookupsIn(const ffi::RemainingArgs& arguments, size_t count, Numbers widths) {
  std::vector<Lookup> lookups(count);
  size_t at = 0;
  for (Lookup& lookup : lookups) {
    const Ints positions = *arguments.get<Ints>(at++), offsets = *arguments.get<Ints>(at++);
    lookup.bags = {positions.typed_data(), offsets.typed_data(), Optional(*arguments.get<Floats>(at++))};
    lookup.bag_count = offsets.element_count() - 1;
    int64_t column = 0;
    for (const int64_t width : widths) {
      if (const float* cotangent = Optional(*arguments.get<Floats>(at++))) lookup.parts.push_back({column, width, cotangent});
      column += width;
    }
  }
  return lookups;
}

struct RowBlocks {
  RowBlocks(int64_t rows, int64_t width) : rows(rows), width(width) {
    while (shift < 6 && width << (shift + 1) <= 2048) ++shift;
  }

  int64_t count() const { return PartsOf(rows, int64_t{1} << shift); }
  Range operator[](int64_t block) const { return {block << shift, std::min((block + 1) << shift, rows)}; }

  // Returns this thread's scratch memory for one block.
  float* Scratch() const { return ThreadScratch<RowBlocks>(width << shift); }

  int64_t rows, width;
  int shift = 0;
};

// Sums each row's gradient. Its terms are added in the order of the lookups' ids, however the work is shared.
//
// The terms are sorted by row, so that a row's sums stay in registers. A narrow part, such as a linear model's weight,
// is scatter-added instead, since sorting would cost more.
class RowSums {
 public:
  RowSums(ffi::ThreadPool& pool, const std::vector<Lookup>& lookups, Numbers widths, RowBlocks blocks)
      : lookups_(lookups), blocks_(blocks) {
    int64_t column = 0, narrow_columns = 0;
    for (const int64_t width : widths) {
      Columns& own = (width <= kNarrowWidth ? narrow_ : wide_).emplace_back(Columns{column, width, {}});
      for (const Lookup& lookup : lookups) own.cotangents.push_back(lookup.CotangentAt(column));
      column += width;
      narrow_columns += width <= kNarrowWidth ? width : 0;
    }
    room_.narrow_sums.resize(std::max<size_t>(room_.narrow_sums.size(), narrow_columns * (blocks.rows + 1)));
    const int64_t tasks = !wide_.empty() + !narrow_.empty();
    ParallelFor(pool, tasks, [&](int64_t task) { task || wide_.empty() ? SumNarrowParts() : SortByRow(); });
  }

  template <typename Widest>
  void Sum(Widest widest, int64_t block, float* sums) const {
    const Range rows = blocks_[block];
    const int64_t stride = blocks_.width;
    for (const Columns& part : wide_) {
      ForRuns(widest, part.width, [&](auto lanes, auto run, int64_t column) {
        float* const first = sums + part.column + column;
        IsPlain() ? SumRun<true>(lanes, run, part, column, rows, first) : SumRun<false>(lanes, run, part, column, rows, first);
      });
    }
    const float* summed = room_.narrow_sums.data() + rows.begin;
    for (const Columns& part : narrow_) {
      for (int64_t column = part.column; column < part.column + part.width; ++column, summed += blocks_.rows + 1) {
        for (int64_t row = 0; row < rows.size(); ++row) sums[row * stride + column] = summed[row];
      }
    }
  }

 private:
  static constexpr int64_t kNarrowWidth = 2, kTermsAhead = 16;

  struct Columns {
    int64_t column, width;
    std::vector<const float*> cotangents;  // of each lookup, or null
  };

  // The lookup and weight of a term. They are not stored if there is just one lookup, without weights.
  struct Source {
    int32_t lookup;
    float weight;
  };

  struct Room {
    std::vector<uint32_t> edges;  // where each row's terms start
    std::vector<int32_t> bags;
    std::vector<Source> sources;
    std::vector<float> narrow_sums;  // column by column
  };

  static Room& OwnRoom() {
    static thread_local Room room;
    return room;
  }

  bool IsPlain() const { return lookups_.size() == 1 && !lookups_[0].bags.weights; }

  // Calls visit(row, bag, weight) for each id. Positions past the last row go to one extra row, which is never read.
  template <typename Visit>
  void ForTerms(const Lookup& lookup, Visit visit) const {
    const Bags bags = lookup.bags;
    const int32_t rows = blocks_.rows, count = lookup.bag_count;
    if (AreSingle(bags, {0, count})) {
      for (int32_t bag = 0; bag < count; ++bag) visit(std::min(bags.rows[bag], rows), bag, 1.0f);
      return;
    }
    for (int32_t bag = 0, id = 0; bag < count; ++bag) {
      for (const int32_t until = bags.offsets[bag + 1]; id < until; ++id) visit(std::min(bags.rows[id], rows), bag, bags.Weight(id));
    }
  }

  void SumNarrowParts() const {
    float* sums = room_.narrow_sums.data();
    for (const Columns& part : narrow_) {
      for (int64_t column = 0; column < part.width; ++column, sums += blocks_.rows + 1) {
        std::fill_n(sums, blocks_.rows + 1, 0.0f);
        for (size_t at = 0; at < lookups_.size(); ++at) {
          if (!part.cotangents[at]) continue;
          ForTerms(lookups_[at], [sums, values = part.cotangents[at] + column, width = part.width](int32_t row, int32_t bag, float weight) {
            sums[row] += weight * values[bag * width];
          });
        }
      }
    }
  }

  void SortByRow() const {
    const int32_t rows = blocks_.rows;
    room_.edges.assign(blocks_.rows + 3, 0);
    uint32_t* const next = room_.edges.data() + 1;
    int64_t terms = 0;
    for (const Lookup& lookup : lookups_) {
      terms += lookup.Ids();
      const int32_t* positions = lookup.bags.rows;
      for (int64_t id = 0, ids = lookup.Ids(); id < ids; ++id) ++next[std::min(positions[id], rows) + 1];
    }
    std::partial_sum(next, next + rows + 1, next);
    room_.bags.resize(std::max<size_t>(room_.bags.size(), terms + kTermsAhead));
    int32_t* const bags = room_.bags.data();
    if (IsPlain()) {
      return ForTerms(lookups_[0], [=](int32_t row, int32_t bag, float) { bags[next[row]++] = bag; });
    }
    room_.sources.resize(room_.bags.size());
    Source* const sources = room_.sources.data();
    for (int32_t at = 0; at < static_cast<int32_t>(lookups_.size()); ++at) {
      ForTerms(lookups_[at], [=](int32_t row, int32_t bag, float weight) {
        const uint32_t term = next[row]++;
        bags[term] = bag, sources[term] = {at, weight};
      });
    }
  }

  template <bool kPlain, typename Wide, typename Run>
  void SumRun(Wide lanes, Run run, const Columns& part, int64_t column, Range rows, float* to) const {
    const uint32_t* const edges = room_.edges.data();
    const int32_t* const bags = room_.bags.data();
    const Source* const sources = room_.sources.data();
    const float *const *const cotangents = part.cotangents.data(), *const only = kPlain ? cotangents[0] : nullptr;
    const int64_t width = part.width, stride = blocks_.width;
    for (int64_t row = rows.begin, term = edges[row]; row < rows.end; ++row, to += stride) {
      typename Wide::Vector sums[run] = {};
      for (const int64_t until = edges[row + 1]; term < until; ++term) {
        const float* const vectors = kPlain ? only : cotangents[sources[term].lookup];
        if (!vectors) continue;
        PrefetchLine<kFirstLevel>(vectors + bags[term + kTermsAhead] * width + column);
        const float *const values = vectors + bags[term] * width + column, weight = kPlain ? 1 : sources[term].weight;
        for (int at = 0; at < run; ++at) sums[at] += weight * lanes.At(values + at * lanes.kCount);
      }
      for (int at = 0; at < run; ++at) lanes.At(to + at * lanes.kCount) = sums[at];
    }
  }

  const std::vector<Lookup>& lookups_;
  const RowBlocks blocks_;
  std::vector<Columns> wide_, narrow_;
  Room& room_ = OwnRoom();  // the caller's, which its helpers use too
};

}  // namespace slotgraph
