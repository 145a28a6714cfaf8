// Kernels for fully connected layers. XLA's products keep bias, ReLU and transposes as passes of their own, and run at
// about half the processor's peak on a layer's sizes.
#include <algorithm>
#include <vector>

#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "kernels/products.h"
#include "kernels/sparse_products.h"

namespace slotgraph {
namespace {

constexpr int64_t kTaskRows = 516;          // enough to make up for packing a block
constexpr int64_t kLeastBlockColumns = 64;  // the widest panel
constexpr int64_t kTaskProducts = 1 << 18;  // below this, a thread of its own costs more than it gains
constexpr int64_t kSmallProducts = 1 << 23;  // up to this, a layer's two gradients are worked out side by side
constexpr float kCostOfTransposing = 0.08;  // as a fraction of a dense product's time

void MultiplyDense(ffi::ThreadPool& pool, const Product& product, int64_t threads) {
  int64_t slices = PartsOf(product.rows, kTaskRows), blocks = PartsOf(product.columns, kBlockColumns);
  // Until the threads get equal shares, the longer side is cut, so that less is read twice.
  while (slices * blocks % threads && slices * blocks < 4 * threads) {
    if (product.columns / blocks > std::max(product.rows / slices, kLeastBlockColumns)) ++blocks;
    else if (slices < PartsOf(product.rows, kTileRows)) ++slices;
    else break;
  }
  ParallelFor(pool, slices * blocks, [&](int64_t number) {
    Vectorised([&](auto widest) {
      using Part = ProductPart<decltype(widest)>;
      const Range rows = EvenPart(product.rows, kTileRows, number / blocks, slices);
      Part(product, rows, EvenPart(product.columns, Part::kPanel, number % blocks, blocks)).Multiply();
    });
  });
}

// Multiplies while skipping the left matrix's zeros. A `mirrored` product is the transpose of the one that is wanted,
// so that the other matrix's zeros are skipped.
void MultiplySparse(ffi::ThreadPool& pool, const Product& product, int64_t threads, bool mirrored) {
  threads = std::min(threads, product.rows / kLeastSparseRows);
  const int64_t bands = PartsOf(PartsOf(product.rows, kSparseRows), threads) * threads;
  ParallelFor(pool, bands, [&](int64_t band) {
    const Range rows = EvenPart(product.rows, 1, band, bands);
    Vectorised([&](auto widest) { SparseProductPart<decltype(widest)>(product, rows, mirrored).Multiply(); });
  });
}

// Computes a one-unit layer's weight gradient. Vectors run down the result, as a tile's would be nearly empty.
void MultiplyTransposedByColumn(ffi::ThreadPool& pool, const Product& product) {
  const int64_t tasks = std::min({TasksFor(product.rows * product.depth), pool.num_threads(), PartsOf(product.rows, 128)});
  ParallelFor(pool, tasks, [&](int64_t task) {
    const Range rows = EvenPart(product.rows, 16, task, tasks);
    std::vector<float> sums(rows.size());  // apart from the other tasks' cache lines
    Vectorised([&](auto widest) {
      for (int64_t k = 0; k < product.depth; ++k) {
        const float *values = product.left.values + k * product.left.across + rows.begin, factor = product.right.values[k];
        ForVectors(widest, 0, rows.size(), [=, to = sums.data()](auto lanes, int64_t at) { lanes.At(to + at) += factor * lanes.At(values + at); });
      }
    });
    std::copy(sums.begin(), sums.end(), product.result + rows.begin);
  });
}

// Estimates a product's cost in multiplications. Sizes count as at least 32, since reading or writing a value takes
// about as long as 32 multiplications.
int64_t Multiplications(const Product& product) {
  return product.rows * std::max<int64_t>(product.depth, 32) * std::max<int64_t>(product.columns, 32);
}

void Multiply(ffi::ThreadPool& pool, const Product& product, int64_t most_threads) {
  if (product.left.across != 1 && product.columns == 1) return MultiplyTransposedByColumn(pool, product);
  const Product mirrored{product.right.Transposed(), product.left.Transposed(), nullptr, false, product.result,
                         product.columns, product.depth, product.rows};
  const int64_t threads = std::max<int64_t>(std::min(Multiplications(product) / kTaskProducts, most_threads), 1);
  float skipping = INFINITY, mirroring = INFINITY;
  Vectorised([&](auto widest) {
    skipping = CostOfSkippingZeros(product, widest.kCount);
    // Only in a weight's gradient is the right matrix likely to have zeros.
    if (product.left.across != 1) {
      mirroring = kCostOfTransposing + CostOfSkippingZeros(mirrored, widest.kCount);
    }
  });
  if (std::min(skipping, mirroring) >= 1) {
    MultiplyDense(pool, product, threads);
  } else {
    MultiplySparse(pool, mirroring < skipping ? mirrored : product, threads, mirroring < skipping);
  }
}

Matrix MatrixOf(const Floats& buffer) { return {buffer.typed_data(), buffer.dimensions()[1], 1}; }

// Computes a layer on the first `count` rows. The result's other rows are padding, and repeat its first.
ffi::Error Layer(ffi::ThreadPool pool, Floats inputs, Floats weight, Floats bias, Ints count, ffi::Result<Floats> result, bool relu) {
  const int64_t real = std::max(*count.typed_data(), 1), columns = weight.dimensions()[1];
  float* values = ToFill(*result);
  Multiply(pool, {MatrixOf(inputs), MatrixOf(weight), Optional(bias), relu, values, real, weight.dimensions()[0], columns},
           pool.num_threads());
  for (int64_t row = real; row < result->dimensions()[0]; ++row) std::copy_n(values, columns, values + row * columns);
  return ffi::Error::Success();
}

// Writes the bias's gradient; and if the outputs were `activated`, the cotangent from before their ReLU.
void BeforeActivation(ffi::ThreadPool& pool, const Floats& cotangent, const float* activated, float* earlier, float* of_bias) {
  const int64_t rows = cotangent.dimensions()[0], columns = cotangent.dimensions()[1];
  const int64_t tasks = TasksFor(rows * columns);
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
            lanes.At(earlier + row * columns + at) = value;
          }
          lanes.At(sums + at) += value;
        });
      }
    });
  });
  std::fill_n(of_bias, columns, 0.0f);
  for (int64_t task = 0; task < tasks; ++task) {
    for (int64_t at = 0; at < columns; ++at) of_bias[at] += partial[task * columns + at];
  }
}

// Computes a layer's gradients. The input is a concatenation of parts, and `first_rows` has each part's first row in
// the weight. Gradients that aren't needed are empty.
ffi::Error LayerGradient(ffi::ThreadPool pool, Floats cotangent, Floats outputs, Floats inputs, Floats weight, Ints count,
                         ffi::Result<Floats> earlier, ffi::Result<Floats> of_bias, ffi::Result<Floats> of_weight,
                         ffi::RemainingRets of_parts, Numbers first_rows) {
  const int64_t real = std::max(*count.typed_data(), 1), units = weight.dimensions()[1], threads = pool.num_threads();
  const float* activated = Optional(outputs);
  if (activated || of_bias->element_count()) {
    BeforeActivation(pool, cotangent, activated, earlier->typed_data(), of_bias->typed_data());
  }
  const Matrix before{activated ? earlier->typed_data() : cotangent.typed_data(), units, 1};
  const auto for_parts = [&](int64_t most_threads) {
    for (size_t at = 0; at < of_parts.size(); ++at) {
      auto part = of_parts.get<Floats>(at).value();
      const int64_t width = part->dimensions()[1];
      const Matrix own{weight.typed_data() + first_rows[at] * units, 1, units};
      Multiply(pool, {before, own, nullptr, false, ToFill(*part), real, units, width}, most_threads);
      std::fill(part->typed_data() + real * width, part->typed_data() + part->element_count(), 0.0f);
    }
  };
  const Product for_weight{MatrixOf(inputs).Transposed(), before, nullptr, false, of_weight->typed_data(),
                           weight.dimensions()[0], real, units};
  const int64_t size = of_weight->element_count() ? Multiplications(for_weight) : 0;
  // Threads that share a product each pack its right matrix, which pays off only for a large product.
  if (of_parts.size() && size >= kTaskProducts && size <= kSmallProducts) {
    const int64_t half = PartsOf(threads, 2);
    ParallelFor(pool, 2, [&](int64_t task) { task ? Multiply(pool, for_weight, half) : for_parts(half); });
  } else {
    for_parts(threads);
    if (size) Multiply(pool, for_weight, threads);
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphLayer, Layer,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Ints>().Ret<Floats>().Attr<bool>("relu"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphLayerGradient, LayerGradient,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Ints>().Ret<Floats>().Ret<Floats>().Ret<Floats>().RemainingRets()
                                  .Attr<Numbers>("first_rows"));

}  // namespace slotgraph
