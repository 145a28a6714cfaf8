// Kernels that sum the gradients of a step's touched rows, and check their norms.
#include <cmath>
#include <numeric>
#include <vector>

#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "tables/row_sums.h"

namespace slotgraph {
namespace {

// Writes the first `count` rows' gradients, and each part's sum of squares. Either may be null.
void SumRows(ffi::ThreadPool& pool, const std::vector<Lookup>& lookups, int64_t count, Numbers widths, float* gradients,
             float* squares) {
  const RowBlocks blocks(count, std::accumulate(widths.begin(), widths.end(), int64_t{0}));
  const RowSums sums(pool, lookups, widths, blocks);
  const size_t squared = squares ? widths.size() : 0;
  std::vector<float> partial(blocks.count() * squared);
  ParallelRanges(pool, blocks.count(), count * (blocks.width + 16), [&](Range own) {
    Vectorised([&](auto widest) {
      for (int64_t block = own.begin; block < own.end; ++block) {
        float* values = gradients ? gradients + blocks[block].begin * blocks.width : blocks.Scratch();
        sums.Sum(widest, block, values);
        for (size_t part = 0; part < squared; values += widths[part++]) {
          partial[block * squared + part] = SumOfSquares(widest, values, widths[part], blocks[block].size(), blocks.width);
        }
      }
    });
  });
  std::fill_n(squares, squared, 0.0f);
  for (size_t at = 0; at < partial.size(); ++at) squares[at % squared] += partial[at];
}

ffi::Error RowGradients(ffi::ThreadPool pool, Ints count, ffi::RemainingArgs pulls, ffi::Result<Floats> gradients,
                        ffi::Result<Floats> squares, Numbers widths, int64_t lookups) {
  SumRows(pool, LookupsIn(pulls, lookups, widths), *count.typed_data(), widths, gradients->typed_data(),
          squares->element_count() ? squares->typed_data() : nullptr);
  return ffi::Error::Success();
}

// Returns a bound on the norm of a lookup's row gradients: the norm of its cotangents times the sum of its weights.
double NormBound(ffi::ThreadPool& pool, const Lookup& lookup) {
  int64_t width = 0;
  for (const auto& part : lookup.parts) width += part.width;
  std::vector<float> partial(TasksFor(lookup.bag_count * width));
  ParallelFor(pool, partial.size(), [&](int64_t task) {
    const Range bags = EvenPart(lookup.bag_count, 1, task, partial.size());
    Vectorised([&](auto widest) {
      for (const auto& part : lookup.parts) {
        partial[task] += SumOfSquares(widest, part.vectors + bags.begin * part.width, bags.size() * part.width);
      }
    });
  });
  double weights = lookup.Ids();
  if (lookup.bags.weights) {
    Vectorised([&](auto widest) { weights = std::sqrt(weights * SumOfSquares(widest, lookup.bags.weights, lookup.Ids())); });
  }
  // Adding 1 covers values whose squares underflowed.
  return (1 + weights) * (1 + std::sqrt(std::accumulate(partial.begin(), partial.end(), 0.0)));
}

// Writes zeros if the row gradients' sums of squares are surely finite, or else the sums themselves.
ffi::Error CheckRowGradients(ffi::ThreadPool pool, Ints count, ffi::RemainingArgs pulls, ffi::Result<Floats> squares,
                             Numbers widths, int64_t lookup_count) {
  constexpr double kSafeNorm = 1e15;
  const std::vector<Lookup> lookups = LookupsIn(pulls, lookup_count, widths);
  double bound = 0;
  for (const Lookup& lookup : lookups) bound += NormBound(pool, lookup);
  if (bound < kSafeNorm) std::fill_n(squares->typed_data(), widths.size(), 0.0f);
  else SumRows(pool, lookups, *count.typed_data(), widths, nullptr, squares->typed_data());
  return ffi::Error::Success();
}

}  // namespace

using ffi::Ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphRowGradients, RowGradients,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Ints>().RemainingArgs().Ret<Floats>().Ret<Floats>()
                                  .Attr<Numbers>("widths").Attr<int64_t>("lookups"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphCheckRowGradients, CheckRowGradients,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Ints>().RemainingArgs().Ret<Floats>()
                                  .Attr<Numbers>("widths").Attr<int64_t>("lookups"));

}  // namespace slotgraph
