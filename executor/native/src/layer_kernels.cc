// Fully connected layers. XLA's products keep bias, ReLU and transposes as passes of their own, and run at
// about half the processor's peak on a layer's sizes. Every sum runs in one order, whatever the threads.
#include <algorithm>
#include <vector>

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace slotgraph {
namespace {

constexpr int kTileRows = 6;
constexpr int64_t kDepth = 128;                // of a panel, which stays in the first-level cache
constexpr int64_t kTaskRows = 264;             // whose part of the left matrix stays in the second
constexpr int64_t kSharedProducts = 3 << 20;  // below this, waking another thread costs more than it gains

// Element (i, j) is at values[i * down + j * across].
struct Matrix {
  const float* values;
  int64_t down, across;
};

struct Product {
  Matrix left, right;
  const float* bias;  // may be null
  bool relu;
  float* result;
  int64_t rows, depth, columns;
};

// `kVectors` vectors of the result's columns. The last may overlap its neighbour, and repeats its values.
template <typename Wide, int kVectors>
class Panel {
 public:
  Panel(const Product& product, int64_t first_vector) : product_(product) {
    for (int at = 0; at < kVectors; ++at) columns_[at] = std::min((first_vector + at) * kLanes, product.columns - kLanes);
  }

  void Multiply(int64_t first_row, int64_t last_row) {
    const int64_t blocks = (product_.depth + kDepth - 1) / kDepth;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t begin = product_.depth * block / blocks, end = product_.depth * (block + 1) / blocks;
      Pack(begin, end - begin);
      for (int64_t row = first_row; row < last_row; row += kTileRows) Tile(row, last_row, begin, end);
    }
  }

 private:
  static constexpr int kLanes = Wide::kCount, kWidth = kVectors * kLanes;
  using Vector = typename Wide::Vector;

  void Pack(int64_t begin, int64_t depth) {
    const Matrix right = product_.right;
    const float* values = right.values + begin * right.down;
    if (right.across == 1) {
      for (int64_t k = 0; k < depth; ++k) {
        for (int at = 0; at < kVectors; ++at) {
          Wide::At(packed_ + k * kWidth + at * kLanes) = Wide::At(values + k * right.down + columns_[at]);
        }
      }
      return;
    }
    using Four = Lanes<4>;
    for (int column = 0; column < kWidth; column += 4) {
      const float* from = values + (columns_[column / kLanes] + column % kLanes) * right.across;
      for (int64_t next = 0; next < depth; next += 4) {
        const int64_t k = std::min(next, depth - 4);
        Four::Vector four[4];
        for (int at = 0; at < 4; ++at) four[at] = Four::At(from + at * right.across + k);
#pragma GCC unroll 4
        for (int at = 0; at < 4; ++at) {
          Four::At(packed_ + (k + at) * kWidth + column) = Four::Vector{four[0][at], four[1][at], four[2][at], four[3][at]};
        }
      }
    }
  }

  // Past the last row, a tile repeats it.
  void Tile(int64_t first_row, int64_t last_row, int64_t begin, int64_t end) const {
    const Product& product = product_;
    const int64_t across = product.left.across;
    const float* left[kTileRows];
    float* result[kTileRows];
    Vector sums[kTileRows][kVectors];
#pragma GCC unroll 8
    for (int at = 0; at < kTileRows; ++at) {
      const int64_t row = std::min(first_row + at, last_row - 1);
      left[at] = product.left.values + row * product.left.down;
      result[at] = product.result + row * product.columns;
      const float* start = begin ? result[at] : product.bias;
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[at][vector] = Vector{};
        if (start) sums[at][vector] = Wide::At(start + columns_[vector]);
        __builtin_prefetch(result[at] + kTileRows * product.columns + columns_[vector], 1);
      }
    }
    const float* right = packed_;
    for (int64_t k = begin * across; k != end * across; k += across, right += kWidth) {
#pragma GCC unroll 8
      for (int at = 0; at < kTileRows; ++at) {
        const float factor = left[at][k];
#pragma GCC unroll 4
        for (int vector = 0; vector < kVectors; ++vector) sums[at][vector] += factor * Wide::At(right + vector * kLanes);
      }
    }
    const bool rectify = product.relu && end == product.depth;
#pragma GCC unroll 8
    for (int at = 0; at < kTileRows; ++at) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        Vector sum = sums[at][vector];
        if (rectify) sum = sum <= 0 ? Vector{} : sum;
        Wide::At(result[at] + columns_[vector]) = sum;
      }
    }
  }

  const Product product_;
  int64_t columns_[kVectors];
  alignas(64) float packed_[kDepth * kWidth];
};

template <int kMost, typename Wide>
void MultiplyPanel(Wide wide, const Product& product, int64_t first, int64_t vectors, int64_t row, int64_t last_row) {
  if constexpr (kMost > 1) {
    if (vectors < kMost) return MultiplyPanel<kMost - 1>(wide, product, first, vectors, row, last_row);
  }
  Panel<Wide, kMost>(product, first).Multiply(row, last_row);
}

// A tile's sums fill most of the vector registers, of which AVX-512 has twice as many.
constexpr int MostVectors(int lanes) { return lanes == 16 ? 4 : 2; }

// Every size is at least 16, but for the result's rows.
ffi::Error Multiply(ffi::ThreadPool pool, Floats left, Floats right, Floats bias, ffi::Result<Floats> result,
                    bool transpose_left, bool transpose_right, bool relu) {
  const auto matrix = [](const Floats& buffer, bool transposed) {
    const int64_t width = buffer.dimensions()[1];
    return Matrix{buffer.typed_data(), transposed ? 1 : width, transposed ? width : 1};
  };
  const Product product{matrix(left, transpose_left),
                        matrix(right, transpose_right),
                        bias.element_count() ? bias.typed_data() : nullptr,
                        relu,
                        result->typed_data(),
                        result->dimensions()[0],
                        left.dimensions()[!transpose_left],
                        result->dimensions()[1]};
  int lanes = 0;
  Vectorised([&](auto widest) { lanes = widest.kCount; });
  const int64_t vectors = (product.columns + lanes - 1) / lanes, tiles = (product.rows + kTileRows - 1) / kTileRows;
  const int64_t panels = (vectors + MostVectors(lanes) - 1) / MostVectors(lanes);
  const bool shared = product.rows * product.depth * product.columns >= kSharedProducts;
  const int64_t bands = std::min(tiles, std::max((product.rows + kTaskRows - 1) / kTaskRows, shared ? (panels + 3) / panels : 1));
  const auto task = [&](int64_t number) {
    const int64_t band = number / panels, panel = number % panels;
    const int64_t first = vectors * panel / panels, count = vectors * (panel + 1) / panels - first;
    const int64_t row = tiles * band / bands * kTileRows;
    const int64_t last_row = std::min(tiles * (band + 1) / bands * kTileRows, product.rows);
    Vectorised([&](auto widest) {
      MultiplyPanel<MostVectors(decltype(widest)::kCount)>(widest, product, first, count, row, last_row);
    });
  };
  if (shared) ParallelFor(pool, bands * panels, task);
  for (int64_t number = 0; !shared && number < bands * panels; ++number) task(number);
  return ffi::Error::Success();
}

// The cotangent from before a ReLU, in place, if `outputs` isn't empty; and the bias's gradient.
ffi::Error BeforeActivation(ffi::ThreadPool pool, Floats, Floats outputs, ffi::Result<Floats> cotangent,
                            ffi::Result<Floats> bias) {
  const int64_t rows = cotangent->dimensions()[0], columns = cotangent->dimensions()[1];
  const int64_t tasks = 1 + rows * columns / (1 << 15);
  const float* activated = outputs.element_count() ? outputs.typed_data() : nullptr;
  std::vector<float> partial(tasks * columns);
  ParallelFor(pool, tasks, [&](int64_t task) {
    Vectorised([&](auto widest) {
      float* sums = partial.data() + task * columns;
      for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) {
        float* values = cotangent->typed_data() + row * columns;
        ForVectors(widest, 0, columns, [&](auto lanes, int64_t at) {
          typename decltype(lanes)::Vector value = lanes.At(values + at), zero = {};
          if (activated) lanes.At(values + at) = value = lanes.At(activated + row * columns + at) <= 0 ? zero : value;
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphMultiply, Multiply,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Ret<Floats>().Attr<bool>("transpose_left").Attr<bool>("transpose_right")
                                  .Attr<bool>("relu"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphBeforeActivation, BeforeActivation,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Ret<Floats>()
                                  .Ret<Floats>());

}  // namespace slotgraph
