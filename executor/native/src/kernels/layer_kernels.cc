// Kernels for fully connected layers. XLA's products keep bias, ReLU and transposes as passes of their own, and run at
// about half the processor's peak on a layer's sizes.
#include <algorithm>
#include <vector>

#include "base/simd.h"
#include "kernels/kernels.h"
#include "kernels/parallel.h"
#include "kernels/products.h"
#include "kernels/repeated_products.h"
#include "kernels/rounded_products.h"
#include "kernels/sparse_products.h"

namespace slotgraph {
namespace {

constexpr int64_t kTaskRows = 516;          // enough to make up for packing a block
constexpr int64_t kRepeatedRows = 1024;     // whose sums stay in the second-level cache
constexpr int64_t kLeastBlockColumns = 64;  // the widest panel
constexpr int64_t kTaskProducts = 1 << 18;  // below this, a thread of its own costs more than it gains
constexpr int64_t kSmallProducts = 1 << 23;  // up to this, a layer's two gradients are worked out side by side
constexpr float kCostOfTransposing = 0.08;  // as a fraction of a dense product's time

template <typename Body>
void WithLanesFor(const Product& product, Body body) { product.is_paired ? WithPairs(body) : Vectorised(body); }

void MultiplyDense(ffi::ThreadPool& pool, const Product& product, int64_t threads) {
  int64_t slices = PartsOf(product.rows, kTaskRows), blocks = PartsOf(product.columns, kBlockColumns);
  // Until the threads get equal shares, the longer side is cut, so that less is read twice.
  while (slices * blocks % threads && slices * blocks < 4 * threads) {
    if (product.columns / blocks > std::max(product.rows / slices, kLeastBlockColumns)) ++blocks;
    else if (slices < PartsOf(product.rows, kTileRows)) ++slices;
    else break;
  }
  ParallelFor(pool, slices * blocks, [&](int64_t number) {
    WithLanesFor(product, [&](auto widest) {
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
    WithLanesFor(product, [&](auto widest) { SparseProductPart<decltype(widest)>(product, rows, mirrored).Multiply(); });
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
                         product.columns, product.depth, product.rows, false, product.is_paired};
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

// Rounds a product's operands to bfloat16, in memory that is valid until this thread's next call.
Product Rounded(ffi::ThreadPool& pool, Product product, int64_t most_threads) {
  const int64_t half = PartsOf(product.depth, 2), size = half * (product.rows + product.columns);
  float* const room = ThreadScratch<Pairing>(size);
  const Pairing left(product.left, product.rows, product.depth, room);
  const Pairing right(product.right.Transposed(), product.columns, product.depth, room + half * product.rows);
  const int64_t shares = std::min(TasksFor(size), most_threads);
  ParallelFor(pool, shares, [&](int64_t share) { left.Run(share, shares), right.Run(share, shares); });
  product.left = left.paired(), product.right = right.paired().Transposed(), product.depth = half, product.is_paired = true;
  return product;
}

void MultiplyRepeated(ffi::ThreadPool& pool, const Product& product, Repeats repeats) {
  const int64_t threads = std::min(PartsOf(product.rows, 256), pool.num_threads());
  const int64_t tasks = PartsOf(PartsOf(product.rows, kRepeatedRows), threads) * threads;
  ParallelFor(pool, tasks, [&](int64_t task) {
    const Range rows = EvenPart(product.rows, 1, task, tasks);
    Vectorised([&](auto widest) { RepeatedProductPart<decltype(widest)>(product, repeats, rows).Multiply(); });
  });
}

// Blocks of rows each have a gradient of the weight, and those are added in order, so threads make no difference.
void ComputeRepeated(ffi::ThreadPool& pool, const RepeatedGradients& gradients, int64_t rows, float* of_inputs, float* of_weight) {
  const int64_t fields = gradients.repeats.fields, size = of_weight ? fields * gradients.width * gradients.units : 0;
  const int64_t blocks = PartsOf(rows, kRepeatedRows), shares = blocks % pool.num_threads() ? std::min(2 * pool.num_threads(), fields) : 1;
  float* const others = ThreadScratch<RepeatedGradients>((blocks - 1) * size);
  ParallelFor(pool, blocks * shares, [&](int64_t task) {
    const int64_t block = task / shares;
    gradients.Compute(EvenPart(rows, 1, block, blocks), EvenPart(fields, 1, task % shares, shares), of_inputs,
                      block && of_weight ? others + (block - 1) * size : of_weight);
  });
  ParallelRanges(pool, size, (blocks - 1) * size, [&](Range own) {
    for (const float* other = others; other != others + (blocks - 1) * size; other += size) {
      for (int64_t at = own.begin; at < own.end; ++at) of_weight[at] += other[at];
    }
  });
}

// One of the parts whose concatenation is a layer's input. It takes three arguments: its values, and the positions and
// the number of its distinct ids. There are no positions unless it is embeddings.
struct InputPart {
  static constexpr size_t kArguments = 3;

  InputPart(const ffi::RemainingArgs& arguments, size_t number) : values(*arguments.get<Floats>(kArguments * number)) {
    const Ints positions = *arguments.get<Ints>(kArguments * number + 1), distinct = *arguments.get<Ints>(kArguments * number + 2);
    repeats = {positions.typed_data(), positions.dimensions()[1], *distinct.typed_data()};
  }

  const Floats values;
  const int64_t width = values.dimensions()[1];
  Repeats repeats;
};

Matrix MatrixOf(const Floats& buffer) { return {buffer.typed_data(), buffer.dimensions()[1], 1}; }

// Computes a layer on the first `count` rows. The result's other rows are padding, and repeat its first.
ffi::Error Layer(ffi::ThreadPool pool, Floats weight, Floats bias, Ints count, ffi::RemainingArgs parts, ffi::Result<Floats> result,
                 bool relu, bool rounds) {
  const int64_t real = std::max(*count.typed_data(), 1), columns = weight.dimensions()[1], threads = pool.num_threads();
  float* values = ToFill(*result);
  Matrix rest = MatrixOf(weight);
  for (size_t at = 0, last = parts.size() / InputPart::kArguments - 1; at <= last; ++at) {
    const InputPart part(parts, at);
    const Product product{MatrixOf(part.values), rest, Optional(bias), relu && at == last, values, real, part.width, columns, at > 0};
    if (!rounds && part.repeats.Pay(real, part.width, columns)) MultiplyRepeated(pool, product, part.repeats);
    else Multiply(pool, rounds ? Rounded(pool, product, threads) : product, threads);
    rest.values += product.depth * columns;
  }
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

// Returns the transpose of a part's first rows. A product needs 8 rows in a transposed matrix, so fewer are copied.
Matrix TransposeOf(const Floats& part, int64_t rows, std::vector<float>* copy) {
  const int64_t width = part.dimensions()[1];
  if (width >= 8) return MatrixOf(part).Transposed();
  copy->resize(width * rows);
  for (int64_t at = 0; at < width * rows; ++at) (*copy)[at % width * rows + at / width] = part.typed_data()[at];
  return {copy->data(), rows, 1};
}

// Computes a layer's gradients. The input is a concatenation of `parts`. Gradients that aren't needed are empty.
ffi::Error LayerGradient(ffi::ThreadPool pool, Floats cotangent, Floats outputs, Floats weight, Ints count, ffi::RemainingArgs parts,
                         ffi::Result<Floats> earlier, ffi::Result<Floats> of_bias, ffi::Result<Floats> of_weight,
                         ffi::RemainingRets of_parts, bool rounds) {
  const int64_t real = std::max(*count.typed_data(), 1), units = weight.dimensions()[1], threads = pool.num_threads();
  const float* activated = Optional(outputs);
  if (activated || of_bias->element_count()) {
    BeforeActivation(pool, cotangent, activated, earlier->typed_data(), of_bias->typed_data());
  }
  const Matrix before{activated ? earlier->typed_data() : cotangent.typed_data(), units, 1};
  std::vector<Product> for_parts, for_weight;
  std::vector<std::vector<float>> copies(of_parts.size());
  int64_t size = 0;
  for (size_t at = 0, first = 0; at < of_parts.size(); first += InputPart(parts, at++).width * units) {
    const InputPart part(parts, at);
    const Floats result = **of_parts.get<Floats>(at);
    const float* const own_weight = weight.typed_data() + first;
    float* const of_part = result.element_count() ? ToFill(result) : nullptr;
    float* const of_own_weight = of_weight->element_count() ? of_weight->typed_data() + first : nullptr;
    if (of_part) std::fill(of_part + real * part.width, of_part + result.element_count(), 0.0f);
    if (!rounds && part.repeats.Pay(real, part.width, units)) {
      const RepeatedGradients gradients{part.values.typed_data(), own_weight, before.values, part.width / part.repeats.fields, units, part.repeats};
      ComputeRepeated(pool, gradients, real, of_part, of_own_weight);
      continue;
    }
    if (of_part) for_parts.push_back({before, {own_weight, 1, units}, nullptr, false, of_part, real, units, part.width});
    if (of_own_weight) {
      for_weight.push_back({TransposeOf(part.values, real, &copies[at]), before, nullptr, false, of_own_weight, part.width, real, units});
      size += Multiplications(for_weight.back());
    }
  }
  const auto multiply = [&](const std::vector<Product>& products, int64_t most_threads) {
    for (const Product& each : products) Multiply(pool, rounds ? Rounded(pool, each, most_threads) : each, most_threads);
  };
  // Threads that share a product each pack its right matrix, which pays off only for a large product.
  if (!for_parts.empty() && size >= kTaskProducts && size <= kSmallProducts) {
    ParallelFor(pool, 2, [&](int64_t task) { multiply(task ? for_weight : for_parts, PartsOf(threads, 2)); });
  } else {
    multiply(for_parts, threads), multiply(for_weight, threads);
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
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                                  .RemainingArgs().Ret<Floats>().Attr<bool>("relu").Attr<bool>("rounds"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphLayerGradient, LayerGradient,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                                  .RemainingArgs().Ret<Floats>().Ret<Floats>().Ret<Floats>().RemainingRets()
                                  .Attr<bool>("rounds"));

}  // namespace slotgraph
