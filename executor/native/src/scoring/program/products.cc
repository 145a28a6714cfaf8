// The nodes that multiply matrices. The right one is packed into panels, which for a weight happens once, at loading.
#include "scoring/program/nodes.h"

namespace slotgraph {
namespace {

constexpr int64_t kPanel = 64, kWidestVector = 16;
constexpr int kTileRows = 6;

int64_t Padded(int64_t columns) { return (columns + kWidestVector - 1) / kWidestVector * kWidestVector; }

// Calls visit(starts) with where each tensor's matrix starts, for every matrix of the shape.
template <size_t N, typename Visit>
void EachMatrix(Axes shape, std::array<Tensor, N> tensors, Visit visit) {
  std::array<const Tensor*, N> stacks;
  for (size_t at = 0; at < N; ++at) tensors[at].shape.rank -= 2, stacks[at] = &tensors[at];
  shape.rank -= 2;
  const Walk<N> walk(shape, stacks);
  walk.Each([&](auto starts) {
    for (int64_t left = walk.count(); left; --left) {
      visit(starts);
      for (size_t at = 0; at < N; ++at) starts[at] += walk.step(at);
    }
  });
}

// Lays each matrix out as panels of up to kPanel columns, one after another, with zeros up to a whole vector.
Tensor Pack(const Call& call) {
  const Tensor& x = call[0];
  const int down = x.Axis(-2), across = down + 1;
  const int64_t depth = x.shape[down], columns = x.shape[across];
  Axes shape = x.shape;
  shape.Set(across, Padded(columns));
  const Tensor packed(Type::kFloat, shape);
  if (!packed.size()) return packed;
  EachMatrix<2>(shape, {packed.Borrowed(), x.Borrowed()}, [&](const auto& starts) {
    float* out = packed.floats() + starts[0];
    for (int64_t first = 0, step = x.strides[across]; first < columns; first += kPanel) {
      const int64_t real = std::min(kPanel, columns - first), width = Padded(real);
      for (int64_t k = 0; k < depth; ++k, out += width) {
        const float* in = x.floats() + starts[1] + k * x.strides[down] + first * step;
        std::fill_n(out + width - kWidestVector, kWidestVector, 0.0f);
        for (int64_t at = 0; at < real; ++at) out[at] = in[at * step];
      }
    }
  });
  return packed;
}

// result = start + left * right, over the listed depths alone. Each sum runs in their order, whatever the tile's size.
struct Product {
  const float *left, *right, *start;  // `start` is one padded row, or null
  float* result;
  int64_t left_stride, rows, depth, columns;  // the columns are padded
  const int32_t* listed;
  int64_t count;
  bool relu;
};

template <int kRows, int kVectors, typename Wide>
void Tile(Wide wide, const Product& product, int64_t row, int64_t column, const float* panel, int64_t width) {
  using Vector = typename Wide::Vector;
  Vector sums[kRows][kVectors] = {};
  const float* left[kRows];
  const auto own = [&](int at) { return std::min(row + at, product.rows - 1); };  // past the end, it repeats the last
#pragma GCC unroll 8
  for (int at = 0; at < kRows; ++at) {
    left[at] = product.left + own(at) * product.left_stride;
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) {
      if (product.start) sums[at][vector] = wide.At(product.start + column + vector * wide.kCount);
    }
  }
  for (const int32_t *k = product.listed, *end = k + product.count; k < end; ++k) {
    Vector across[kVectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) across[vector] = wide.At(panel + *k * width + vector * wide.kCount);
#pragma GCC unroll 8
    for (int at = 0; at < kRows; ++at) {
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) AddProduct(wide, sums[at][vector], left[at][*k], across[vector]);
    }
  }
#pragma GCC unroll 8
  for (int at = 0; at < kRows; ++at) {
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) {
      Vector sum = sums[at][vector];
      if (product.relu) Rectify(wide, sum);
      wide.At(product.result + own(at) * product.columns + column + vector * wide.kCount) = sum;
    }
  }
}

// Covers a panel with tiles of up to kVectors vectors, from its column `done` on.
template <int kRows, int kVectors, typename Wide>
void Tiles(Wide wide, const Product& product, int64_t column, int64_t width, int64_t done = 0) {
  for (; done + kVectors * wide.kCount <= width; done += kVectors * wide.kCount) {
    for (int64_t row = 0; row < product.rows; row += kRows) {
      Tile<kRows, kVectors>(wide, product, row, column + done, product.right + column * product.depth + done, width);
    }
  }
  if constexpr (kVectors > 1) Tiles<kRows, kVectors / 2>(wide, product, column, width, done);
}

void Multiply(const Product& product) {
  Vectorised([&](auto wide) {
    constexpr bool kHasManyRegisters = decltype(wide)::kCount == 16;
    for (int64_t column = 0; column < product.columns; column += kPanel) {
      const int64_t width = std::min(kPanel, product.columns - column);
      product.rows == 1 ? Tiles<1, kHasManyRegisters ? 4 : 8>(wide, product, column, width)
                        : Tiles<kTileRows, kHasManyRegisters ? 4 : 2>(wide, product, column, width);
    }
  });
}

// Lists the depths for which `wanted` holds, and returns how many they are.
template <typename Wanted>
int64_t List(int64_t depth, int32_t* listed, Wanted wanted) {
  int64_t count = 0;
  for (int64_t k = 0; k < depth; ++k) listed[count] = k, count += wanted(k);
  return count;
}

// Multiplies once the columns that all the rows share, as candidates do their context's, and the others for each row.
void MultiplySharing(Product product, int32_t* listed) {
  const Tensor marks(Type::kFloat, {product.depth}), start(Type::kFloat, {product.columns});
  float* __restrict differs = marks.floats();
  std::fill_n(differs, product.depth, 0.0f);
  Vectorised([&, first = product.left, depth = product.depth](auto) {
    for (int64_t row = 1; row < product.rows; ++row) {
      const float* own = first + row * product.left_stride;
      for (int64_t k = 0; k < depth; ++k) differs[k] += own[k] != first[k];
    }
  });
  Product once = product;
  once.rows = 1, once.relu = false, once.result = start.floats();
  once.count = List(product.depth, listed, [&](int64_t k) { return !differs[k] & (product.left[k] != 0); });
  Multiply(once);
  product.start = once.result;
  product.count = List(product.depth, listed, [&](int64_t k) { return differs[k] != 0; });
  Multiply(product);
}

// Multiplies input 0 by the packed input 1, and adds any padded bias, input 2. Its attributes are whether a ReLU
// follows, and the number of columns. That is -1 if it varies, and input 2 is then the unpacked matrix.
Tensor MatMul(const Call& call) {
  const Tensor right = call[1].Contiguous();
  Tensor left = call[0];
  const int64_t depth = left.shape[left.Axis(-1)], padded = right.shape[right.Axis(-1)];
  const int64_t columns = call.Attribute(1) >= 0 ? call.Attribute(1) : call[2].shape[call[2].Axis(-1)];
  const bool has_bias = call.Attribute(1) >= 0 && call.node.inputs.size() > 2;
  Expect(right.shape[right.Axis(-2)] == depth && columns <= padded && Padded(columns) == padded, "matrices do not fit");
  const Tensor bias = has_bias ? call[2].Contiguous() : Tensor();
  Expect(!has_bias || bias.size() == padded, "a bias does not fit");
  Axes outer = left.shape, others = right.shape;
  Expect(left.rank() > 1, "a matrix has one axis");
  outer.Set(left.Axis(-1), 1), others.Set(right.Axis(-2), 1), others.Set(right.Axis(-1), 1);
  Axes shape = BroadcastShapes(outer, others);
  shape.Set(shape.rank - 1, padded);
  const Tensor result(Type::kFloat, shape);
  Tensor out = result.Borrowed();
  if (!result.size()) return result.Sliced(shape.rank - 1, 0, columns);
  if (right.rank() == 2 && left.rank() > 2) left = left.Reshaped({outer.Count(), depth}), out = out.Reshaped({outer.Count(), padded});
  if (depth > 1 && left.strides[left.Axis(-1)] != 1) left = left.Copied();
  const Memory room((depth + 1) * sizeof(int32_t));
  auto* const listed = reinterpret_cast<int32_t*>(room.data());
  const int64_t rows = left.shape[left.Axis(-2)];
  EachMatrix<3>(out.shape, {out, left.Borrowed(), right.Borrowed()}, [&](const auto& starts) {
    Product product{left.floats() + starts[1], right.floats() + starts[2], has_bias ? bias.floats() : nullptr, out.floats() + starts[0],
                    left.strides[left.Axis(-2)], rows, depth, padded, listed, depth, call.Attribute(0) != 0};
    if (call.scope.ranks && right.rank() == 2 && rows > 2 * kTileRows) return MultiplySharing(product, listed);
    // One row's time goes into reading the weights, of which it needs none for a ReLU's zeros.
    const bool skips = rows == 1 && depth >= kPanel && std::count(product.left + depth / 2 - 8, product.left + depth / 2 + 8, 0.0f) > 3;
    skips ? void(product.count = List(depth, listed, [&](int64_t k) { return product.left[k] != 0; })) : std::iota(listed, listed + depth, 0);
    Multiply(product);
  });
  return result.Sliced(shape.rank - 1, 0, columns);
}

}  // namespace

void AddProducts(Functions& functions) { functions.insert({{"Pack", Pack}, {"MatMul", MatMul}}); }

}  // namespace slotgraph
