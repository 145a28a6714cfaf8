// Kernels for the weighted sum of x[i, j] * x[j, i] over an example's square of vectors, as in a field-aware
// factorization machine. The square's rows come in parts, which are read where they lie. Its last rows may each be a
// number of the example's times a row that all examples share, and are then never stored.
#include <algorithm>
#include <vector>

#include "base/scratch.h"
#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"

namespace slotgraph {
namespace {

constexpr int kRows = 4;  // taken together, so that their mirror images share cache lines and their sums overlap
constexpr int64_t kMostTasks = 16;  // however many threads there are, so that sums don't depend on them

struct Squares {
  std::vector<Floats> parts;
  Floats numbers, shared;

  int64_t examples() const { return numbers.dimensions()[0]; }
  int64_t scaled() const { return shared.dimensions()[0]; }
  int64_t row_width() const { return shared.dimensions()[1]; }
  int64_t tasks() const { return std::min({TasksFor(examples() * row_width() * scaled() + parts[0].element_count()), examples(), kMostTasks}); }

  // Calls body(widest, task, example, rows) for each example, with the start of each row of its square.
  template <typename Body>
  void ForEach(ffi::ThreadPool& pool, Body body) const {
    const int64_t width = row_width();
    ParallelFor(pool, tasks(), [&](int64_t task) {
      const Range own = EvenPart(examples(), 1, task, tasks());
      float* const scratch = ThreadScratch<Squares>(scaled() * width);
      std::vector<float*> rows;
      for (int64_t example = own.begin; example < own.end; ++example, rows.clear()) {
        for (const Floats& part : parts) {
          const int64_t count = part.dimensions()[1];
          for (int64_t row = 0; row < count; ++row) rows.push_back(part.typed_data() + (example * count + row) * width);
        }
        Vectorised([&](auto widest) {
          for (int64_t row = 0; row < scaled(); ++row) {
            const float number = numbers.typed_data()[example * scaled() + row], *const from = shared.typed_data() + row * width;
            float* const to = rows.emplace_back(scratch + row * width);
            ForVectors(widest, 0, width, [&](auto lanes, int64_t at) { lanes.At(to + at) = number * lanes.At(from + at); });
          }
          body(widest, task, example, rows.data());
        });
      }
    });
  }
};

// Calls visit(turn, weight, x[i, j], x[j, i]) for each i <= j, where `turn` is i's place among kRows.
template <typename Visit>
void ForPairs(float* const* rows, const Floats& weights, int64_t width, int64_t column, Visit visit) {
  const int64_t size = weights.dimensions()[0];
  for (int64_t first = 0; first < size; first += kRows) {
    for (int64_t j = first; j < size; ++j) {
      const float* const weight = weights.typed_data() + j * size + first;
      float* const mirrored = rows[j] + first * width + column;
#pragma GCC unroll 4
      for (int turn = 0; turn < kRows; ++turn) {
        if (first + turn <= j) visit(turn, weight[turn], rows[first + turn] + j * width + column, mirrored + turn * width);
      }
    }
  }
}

// `weights` has each pair's weight on or below its diagonal.
ffi::Error MirroredProducts(ffi::ThreadPool pool, Floats weights, Floats numbers, Floats shared, ffi::RemainingArgs parts,
                            ffi::Result<Floats> sums) {
  Squares squares{{}, numbers, shared};
  for (size_t at = 0; at < parts.size(); ++at) squares.parts.push_back(*parts.get<Floats>(at));
  const int64_t width = sums->dimensions()[1];
  squares.ForEach(pool, [&](auto widest, int64_t, int64_t example, float* const* rows) {
    ForVectors(widest, 0, width, [&](auto lanes, int64_t column) {
      typename decltype(lanes)::Vector own[kRows] = {};
      ForPairs(rows, weights, width, column, [&](int turn, float weight, float* x, float* mirrored) {
        own[turn] += weight * lanes.At(x) * lanes.At(mirrored);
      });
      lanes.At(sums->typed_data() + example * width + column) = own[0] + own[1] + own[2] + own[3];
    });
  });
  return ffi::Error::Success();
}

// Overwrites the parts with their gradients. The diagonal of `weights` is doubled.
ffi::Error MirroredProductsGradient(ffi::ThreadPool pool, Floats weights, Floats of_sums, Floats numbers, Floats shared, ffi::RemainingArgs,
                                    ffi::Result<Floats> of_numbers, ffi::Result<Floats> of_shared, ffi::RemainingRets parts) {
  Squares squares{{}, numbers, shared};
  for (size_t at = 0; at < parts.size(); ++at) squares.parts.push_back(*parts.get<Floats>(at).value());
  const int64_t width = of_sums.dimensions()[1], scaled = squares.scaled(), size = shared.element_count();
  std::vector<float> of_tasks(squares.tasks() * size);
  squares.ForEach(pool, [&](auto widest, int64_t task, int64_t example, float* const* rows) {
    ForVectors(widest, 0, width, [&](auto lanes, int64_t column) {
      using Vector = typename decltype(lanes)::Vector;
      const Vector cotangent = lanes.At(of_sums.typed_data() + example * width + column);
      ForPairs(rows, weights, width, column, [&](int, float weight, float* x, float* mirrored) {
        const Vector scale = weight * cotangent, one = lanes.At(x), other = lanes.At(mirrored);
        lanes.At(x) = scale * other, lanes.At(mirrored) = scale * one;
      });
    });
    for (int64_t row = 0; row < scaled; ++row) {
      const int64_t start = row * squares.row_width();
      const float number = numbers.typed_data()[example * scaled + row], *const gradient = rows[weights.dimensions()[0] - scaled + row];
      float* const total = of_tasks.data() + task * size + start;
      LaneSum<widest.kCount> of_number;
      ForVectors(widest, 0, squares.row_width(), [&](auto lanes, int64_t at) {
        lanes.At(total + at) += number * lanes.At(gradient + at);
        of_number.Add(lanes.At(gradient + at) * lanes.At(shared.typed_data() + start + at));
      });
      of_numbers->typed_data()[example * scaled + row] = of_number.Total();
    }
  });
  std::fill_n(of_shared->typed_data(), size, 0.0f);
  for (int64_t task = 0; task < squares.tasks(); ++task) {
    for (int64_t at = 0; at < size; ++at) of_shared->typed_data()[at] += of_tasks[task * size + at];
  }
  return ffi::Error::Success();
}

}  // namespace

using ffi::Ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphMirroredProducts, MirroredProducts,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().RemainingArgs().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphMirroredProductsGradient, MirroredProductsGradient,
                              Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().RemainingArgs()
                                  .Ret<Floats>().Ret<Floats>().RemainingRets());

}  // namespace slotgraph
