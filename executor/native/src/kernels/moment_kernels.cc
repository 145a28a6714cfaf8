// Kernels for the sums and sums of squares over an example's fields, as in a factorization machine. XLA would read the
// fields once for each, and on one thread.
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "tables/bag_vectors.h"

namespace slotgraph {
namespace {

// Calls body(lanes, vectors, first, at) for runs of each example's columns. `first` is where the run starts in the
// example's first field, and `at` where it does in the example's sums.
template <typename Body>
void ForColumns(ffi::ThreadPool& pool, const Floats& x, Body body) {
  const int64_t fields = x.dimensions()[1], width = x.dimensions()[2];
  ParallelRanges(pool, x.dimensions()[0], x.element_count(), [&](Range own) {
    Vectorised([&](auto widest) {
      for (int64_t row = own.begin; row < own.end; ++row) {
        const auto visit = [&](auto lanes, auto run, int64_t at) { body(lanes, run, row * fields * width + at, row * width + at); };
        int64_t column = 0;
        for (; column + 2 * widest.kCount <= width; column += 2 * widest.kCount) visit(widest, Count<2>{}, column);
        ForVectors(widest, column, width, [&](auto lanes, int64_t at) { visit(lanes, Count<1>{}, at); });
      }
    });
  });
}

ffi::Error Moments(ffi::ThreadPool pool, Floats x, ffi::Result<Floats> sums, ffi::Result<Floats> squares) {
  const int64_t fields = x.dimensions()[1], width = x.dimensions()[2];
  ForColumns(pool, x, [&](auto lanes, auto run, int64_t first, int64_t to) {
    typename decltype(lanes)::Vector sum[run] = {}, square[run] = {};
    for (const float *values = x.typed_data() + first, *end = values + fields * width; values != end; values += width) {
      for (int at = 0; at < run; ++at) {
        const auto value = lanes.At(values + at * lanes.kCount);
        sum[at] += value;
        square[at] += value * value;
      }
    }
    for (int at = 0; at < run; ++at) {
      lanes.At(sums->typed_data() + to + at * lanes.kCount) = sum[at];
      lanes.At(squares->typed_data() + to + at * lanes.kCount) = square[at];
    }
  });
  return ffi::Error::Success();
}

// Overwrites the fields with their gradient. `later` is the gradient from the fields' other readers, or empty.
ffi::Error MomentsGradient(ffi::ThreadPool pool, Floats x, Floats of_sums, Floats of_squares, Floats later,
                           ffi::Result<Floats> of_x) {
  const int64_t fields = x.dimensions()[1], width = x.dimensions()[2];
  ForColumns(pool, x, [&](auto lanes, auto run, int64_t first, int64_t from) {
    typename decltype(lanes)::Vector constant[run], slope[run];
    for (int at = 0; at < run; ++at) {
      constant[at] = lanes.At(of_sums.typed_data() + from + at * lanes.kCount);
      slope[at] = 2 * lanes.At(of_squares.typed_data() + from + at * lanes.kCount);
    }
    float* const values = of_x->typed_data();
    const float* const others = Optional(later);
    for (int64_t field = first, end = first + fields * width; field != end; field += width) {
      for (int at = 0; at < run; ++at) {
        const int64_t place = field + at * lanes.kCount;
        const auto own = constant[at] + slope[at] * lanes.At(values + place);
        lanes.At(values + place) = others ? own + lanes.At(others + place) : own;
      }
    }
  });
  return ffi::Error::Success();
}

}  // namespace

using ffi::Ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphMoments, Moments,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphMomentsGradient, MomentsGradient,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Ret<Floats>());

}  // namespace slotgraph
