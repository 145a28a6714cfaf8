// Fully connected layers. XLA's products keep bias, ReLU and transposes as passes of their own, and run at
// about half the processor's peak on a layer's sizes.
#include <algorithm>
#include <vector>

#include "kernels.h"
#include "parallel.h"
#include "products.h"
#include "simd.h"
#include "sparse_products.h"

namespace slotgraph {
namespace {

constexpr int64_t kTaskRows = 516;          // enough to make up for packing a block
constexpr int64_t kTaskProducts = 1 << 18;  // below this, a thread of its own costs more than it gains
constexpr float kCostOfTransposing = 0.08;  // as a part of a dense product

void MultiplyDense(ffi::ThreadPool& pool, const Product& product, int64_t threads) {
  const int64_t blocks = PartsOf(product.columns, kBlockColumns);
  const int64_t slices = std::min(PartsOf(product.rows, kTileRows),
                                 std::max(PartsOf(product.rows, kTaskRows), PartsOf(threads, blocks)));
  ParallelFor(pool, slices * blocks, [&](int64_t number) {
    Vectorised([&](auto widest) {
      using Part = ProductPart<decltype(widest)>;
      const Range rows = EvenPart(product.rows, kTileRows, number / blocks, slices);
      Part(product, rows, EvenPart(product.columns, Part::kPanel, number % blocks, blocks)).Multiply();
    });
  });
}

template <typename Body>
void ForSparseBands(ffi::ThreadPool& pool, int64_t rows, int64_t threads, const Body& body) {
  threads = std::min(threads, rows / kLeastSparseRows);
  const int64_t slices = PartsOf(PartsOf(rows, kSparseRows), threads) * threads;
  ParallelFor(pool, slices, [&](int64_t slice) { body(EvenPart(rows, 1, slice, slices)); });
}

void MultiplyBand(const Product& product, Range rows) {
  Vectorised([&](auto widest) { SparseProductPart<decltype(widest)>(product, rows).Multiply(); });
}

// `mirrored` gives the transpose of its `result`, so that the zeros of the other matrix are skipped.
void MultiplyMirroredBand(const Product& mirrored, Range rows) {
  static thread_local std::vector<float> room;
  room.resize(std::max<size_t>(room.size(), rows.size() * mirrored.columns));
  Product slice = mirrored;
  slice.left.values += rows.begin * slice.left.down;
  slice.result = room.data();
  MultiplyBand(slice, {0, rows.size()});
  Transpose(slice.result, rows.size(), slice.columns, mirrored.result + rows.begin, mirrored.rows);
}

// Of the left matrix's stored rows, only the first `count` are real. The result's others are zeros in a gradient, and
// otherwise repeat its first. The right matrix starts at its stored row `first_row`.
ffi::Error Multiply(ffi::ThreadPool pool, Floats left, Floats right, Floats bias, Ints count, ffi::Result<Floats> result,
                    bool transpose_left, bool transpose_right, bool relu, int64_t first_row) {
  const auto matrix = [](const Floats& buffer, bool transposed, int64_t first_row) {
    const int64_t width = buffer.dimensions()[1];
    return Matrix{buffer.typed_data() + first_row * width, transposed ? 1 : width, transposed ? width : 1};
  };
  const int64_t real = std::max(*count.typed_data(), 1), rows = result->dimensions()[0];
  const Product product{matrix(left, transpose_left, 0),
                        matrix(right, transpose_right, first_row),
                        Optional(bias),
                        relu,
                        result->typed_data(),
                        transpose_left ? rows : real,
                        transpose_left ? real : left.dimensions()[1],
                        result->dimensions()[1]};
  const Product mirrored{product.right.Transposed(), product.left.Transposed(), nullptr, false, product.result,
                         product.columns, product.depth, product.rows};
  const int64_t threads =
      std::max<int64_t>(std::min(product.rows * product.depth * product.columns / kTaskProducts, pool.num_threads()), 1);
  float skipping = INFINITY, mirroring = INFINITY;
  Vectorised([&](auto widest) {
    skipping = CostOfSkippingZeros(product, widest.kCount);
    // Only in a weight's gradient is the right matrix likely to have zeros.
    if (transpose_left && !product.bias && !relu) {
      mirroring = kCostOfTransposing + CostOfSkippingZeros(mirrored, widest.kCount);
    }
  });
  if (std::min(skipping, mirroring) >= 1) {
    MultiplyDense(pool, product, threads);
  } else if (skipping <= mirroring) {
    ForSparseBands(pool, product.rows, threads, [&](Range rows) { MultiplyBand(product, rows); });
  } else {
    ForSparseBands(pool, mirrored.rows, threads, [&](Range rows) { MultiplyMirroredBand(mirrored, rows); });
  }
  for (int64_t row = product.rows; row < rows; ++row) {
    float* to = product.result + row * product.columns;
    transpose_right ? std::fill_n(to, product.columns, 0.0f) : std::copy_n(product.result, product.columns, to);
  }
  return ffi::Error::Success();
}

// The bias's gradient; and unless `outputs` is empty, the cotangent from before their ReLU.
ffi::Error BeforeActivation(ffi::ThreadPool pool, Floats cotangent, Floats outputs, ffi::Result<Floats> earlier,
                            ffi::Result<Floats> bias) {
  const int64_t rows = cotangent.dimensions()[0], columns = cotangent.dimensions()[1];
  const int64_t tasks = TasksFor(rows * columns);
  const float* activated = Optional(outputs);
  std::vector<float> partial(tasks * columns);
  ParallelFor(pool, tasks, [&](int64_t task) {
    Vectorised([&](auto widest) {
      float* sums = partial.data() + task * columns;
      const Range own = EvenPart(rows, 1, task, tasks);
      for (int64_t row = own.begin; row < own.end; ++row) {
        const float* values = cotangent.typed_data() + row * columns;
        ForVectors(widest, 0, columns, [&](auto lanes, int64_t at) {
          typename decltype(lanes)::Vector value = lanes.At(values + at), zero = {};
          if (activated) {
            value = lanes.At(activated + row * columns + at) <= 0 ? zero : value;
            lanes.At(earlier->typed_data() + row * columns + at) = value;
          }
          lanes.At(sums + at) += value;
        });
      }
    });
  });
  float* sums = bias->typed_data();
  std::fill_n(sums, columns, 0.0f);
  for (int64_t task = 0; task < tasks; ++task) {
    for (int64_t at = 0; at < columns; ++at) sums[at] += partial[task * columns + at];
  }
  return ffi::Error::Success();
}

}  // namespace

void MultiplyAlone(const Product& product) {
  for (int64_t column = 0; column < product.columns; column += kBlockColumns) {
    const Range columns{column, std::min(column + kBlockColumns, product.columns)};
    Vectorised([&](auto widest) { ProductPart<decltype(widest)>(product, {0, product.rows}, columns).Multiply(); });
  }
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphMultiply, Multiply,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Ints>().Ret<Floats>().Attr<bool>("transpose_left").Attr<bool>("transpose_right")
                                  .Attr<bool>("relu").Attr<int64_t>("first_row"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphBeforeActivation, BeforeActivation,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Ret<Floats>()
                                  .Ret<Floats>());

}  // namespace slotgraph
