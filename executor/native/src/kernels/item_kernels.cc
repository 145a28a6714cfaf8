// Gather, segment sum and segment max for the items of variable-length slots. XLA's scatter, which is every gather's
// gradient, takes one number at a time on one thread.
#include <algorithm>
#include <cmath>

#include "base/elementary.h"
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"

namespace slotgraph {
namespace {

// Gathers rows. A position outside the rows gives zeros.
ffi::Error TakeItems(ffi::ThreadPool pool, Floats x, Ints positions, ffi::Result<Floats> result) {
  const int64_t rows = x.dimensions()[0], width = x.dimensions()[1];
  float* const taken = ToFill(*result);
  ParallelRanges(pool, positions.element_count(), result->element_count(), [&](Range own) {
    Vectorised([&](auto wide) {
      for (int64_t item = own.begin; item < own.end; ++item) {
        const int64_t row = positions.typed_data()[item];
        float* to = taken + item * width;
        if (row < 0 || row >= rows) std::fill_n(to, width, 0.0f);
        else ForVectors(wide, 0, width, [&](auto lanes, int64_t at) { lanes.At(to + at) = lanes.At(x.typed_data() + row * width + at); });
      }
    });
  });
  return ffi::Error::Success();
}

// Sets each row of the result to the sum or maximum of the items at its position. One thread takes those, in order.
ffi::Error CombineItems(ffi::ThreadPool pool, Floats items, Ints positions, ffi::Result<Floats> result, bool largest) {
  const int64_t width = items.dimensions()[1], count = positions.element_count();
  const int64_t tasks = std::min(TasksFor(items.element_count()), 2 * std::max<int64_t>(pool.num_threads(), 1));
  ParallelFor(pool, tasks, [&](int64_t task) {
    const Range own = EvenPart(result->dimensions()[0], 1, task, tasks);
    std::fill_n(result->typed_data() + own.begin * width, own.size() * width, largest ? -INFINITY : 0.0f);
    Vectorised([&](auto wide) {
      for (int64_t item = 0; item < count; ++item) {
        const int64_t row = positions.typed_data()[item];
        if (row < own.begin || row >= own.end) continue;
        float* to = result->typed_data() + row * width;
        ForVectors(wide, 0, width, [&](auto lanes, int64_t at) {
          auto held = lanes.At(to + at), value = lanes.At(items.typed_data() + item * width + at);
          if (largest) Raise(held, value);
          else held += value;
          lanes.At(to + at) = held;
        });
      }
    });
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphTakeItems, TakeItems,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphCombineItems, CombineItems,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Ints>().Ret<Floats>()
                                  .Attr<bool>("largest"));

}  // namespace slotgraph
