// The gradients of the rows that a step touched, a block of rows at a time. Blocks can be summed on any
// thread, and each just before it is used, while it is in the first-level cache.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

#include "bag_vectors.h"
#include "parallel.h"
#include "prefetch.h"
#include "range.h"

namespace slotgraph {

// Bags of positions among the touched rows, with their cotangents.
struct Lookup {
  Bags bags;
  int64_t bag_count;
  std::vector<Part<const float>> parts;

  int64_t Ids() const { return bags.offsets[bag_count]; }
};

// For each lookup, `arguments` holds positions, offsets, weights, and a cotangent (or nothing) for each part.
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

constexpr int64_t kNarrowWidth = 2;

struct RowBlocks {
  RowBlocks(int64_t rows, int64_t width) : rows(rows), width(width) {
    while (shift < 6 && width << (shift + 1) <= 2048) ++shift;
  }

  // One block for narrow rows, such as a linear model's, if it fits the cache. Its terms then need no sorting.
  RowBlocks Joined() const {
    RowBlocks joined = *this;
    while (width <= kNarrowWidth && rows * width <= 8192 && joined.count() > 1) ++joined.shift;
    return joined;
  }

  int64_t count() const { return PartsOf(rows, int64_t{1} << shift); }
  Range operator[](int64_t block) const { return {block << shift, std::min((block + 1) << shift, rows)}; }

  // This thread's room for one block, from the start of a cache line.
  float* Scratch() const {
    struct alignas(64) Line {
      float values[16];
    };
    static thread_local std::vector<Line> lines;
    lines.resize(std::max<size_t>(lines.size(), PartsOf(width << shift, 16)));
    return lines.data()->values;
  }

  int64_t rows, width;
  int shift = 0;
};

// A row's terms are added in the order of the lookups' ids, however the work is shared.
class RowSums {
 public:
  RowSums(ffi::ThreadPool& pool, const std::vector<Lookup>& lookups, RowBlocks blocks) : lookups_(lookups), blocks_(blocks) {
    if (IsUnsorted()) return;
    static thread_local std::vector<Term> terms;
    size_t ids = 0;
    for (const Lookup& lookup : lookups) {
      const int64_t count = std::min(PartsOf(lookup.Ids(), kStretchIds), kMostStretches);
      for (int64_t at = 0; at < count; ++at) stretches_.push_back({&lookup, EvenPart(lookup.bag_count, 1, at, count), ids});
      ids += lookup.Ids();
    }
    terms.resize(std::max(terms.size(), ids));
    terms_ = terms.data();
    ParallelFor(pool, stretches_.size(), [&](int64_t at) { SortByBlock(stretches_[at]); });
  }

  template <typename Widest>
  void Sum(Widest widest, int64_t block, float* sums) const {
    const int64_t stride = blocks_.width;
    std::fill_n(sums, blocks_[block].size() * stride, 0.0f);
    if (IsUnsorted()) return SumInOrder(sums);
    for (const Stretch& stretch : stretches_) {
      const Term *first = terms_ + stretch.edges[block], *last = terms_ + stretch.edges[block + 1];
      const Term* const end = terms_ + stretch.edges[blocks_.count()];
      const bool outgrow_caches = stretch.lookup->bag_count * stride > kCachedFloats;
      if (first == last) continue;
      ForRuns(widest, stretch.lookup->parts, [=](auto lanes, auto run, auto part, int64_t column) {
        for (const Term* next = first; next != last; ++next) {
          const Term term = *next;
          if (outgrow_caches) {  // the term is often one of the next block's
            PrefetchLine(part.vectors + next[std::min(kTermsAhead, end - 1 - next)].bag * part.width + column);
          }
          float* row = sums + term.row * stride + part.column + column;
          const float* vector = part.vectors + term.bag * part.width + column;
          for (int at = 0; at < run * lanes.kCount; at += lanes.kCount) lanes.At(row + at) += term.weight * lanes.At(vector + at);
        }
      });
    }
  }

 private:
  static constexpr int64_t kStretchIds = 8192, kMostStretches = 8, kCachedFloats = 1 << 20;
  static constexpr std::ptrdiff_t kTermsAhead = 24;

  struct Term {
    int32_t row, bag;  // the row within its block
    float weight;
  };

  // Some of a lookup's bags, which one thread sorts.
  struct Stretch {
    const Lookup* lookup;
    Range bags;
    size_t earlier_ids;         // of other lookups
    std::vector<size_t> edges;  // of each block's terms
  };

  bool IsUnsorted() const { return blocks_.width <= kNarrowWidth && blocks_.count() == 1; }

  void SumInOrder(float* sums) const {
    const int64_t stride = blocks_.width, rows = blocks_.rows;
    for (const Lookup& lookup : lookups_) {
      const Bags bags = lookup.bags;
      const bool single = AreSingle(bags, {0, lookup.bag_count});
      for (const Part<const float> part : lookup.parts) {
        for (int64_t column = 0; column < part.width; ++column) {
          const auto add = [&](int64_t id, int64_t bag, float weight) {
            if (bags.rows[id] < rows) sums[bags.rows[id] * stride + part.column + column] += weight * part.vectors[bag * part.width + column];
          };
          for (int64_t bag = 0; single && bag < lookup.bag_count; ++bag) add(bag, bag, 1);
          for (int64_t bag = 0, id = 0; !single && bag < lookup.bag_count; ++bag) {
            for (; id < bags.offsets[bag + 1]; ++id) add(id, bag, bags.Weight(id));
          }
        }
      }
    }
  }

  void SortByBlock(Stretch& stretch) const {
    const Bags bags = stretch.lookup->bags;
    const Range own = stretch.bags, ids{bags.offsets[own.begin], bags.offsets[own.end]};
    const int64_t shift = blocks_.shift, rows = blocks_.rows, blocks = blocks_.count();
    // A last block, which nobody sums, takes any position past the rows.
    const auto block_of = [=](int32_t row) { return row < rows ? row >> shift : blocks; };
    stretch.edges.assign(blocks + 3, 0);
    stretch.edges[0] = stretch.edges[1] = stretch.earlier_ids + ids.begin;
    size_t* const next = stretch.edges.data() + 1;
    for (int64_t id = ids.begin; id < ids.end; ++id) ++next[block_of(bags.rows[id]) + 1];
    std::partial_sum(next, next + blocks + 1, next);
    Term* const terms = terms_;
    const auto place = [=](int64_t id, int64_t bag, float weight) {
      const int32_t row = bags.rows[id];
      terms[next[block_of(row)]++] = {row & ((1 << shift) - 1), static_cast<int32_t>(bag), weight};
    };
    if (AreSingle(bags, own)) {
      for (int64_t at = 0; at < own.size(); ++at) place(ids.begin + at, own.begin + at, 1);
      return;
    }
    for (int64_t id = ids.begin, bag = own.begin; bag < own.end; ++bag) {
      for (const int64_t until = bags.offsets[bag + 1]; id < until; ++id) place(id, bag, bags.Weight(id));
    }
  }

  const std::vector<Lookup>& lookups_;
  const RowBlocks blocks_;
  std::vector<Stretch> stretches_;
  Term* terms_ = nullptr;
};

}  // namespace slotgraph
