// Strided arrays, as NumPy has them, in memory that each thread reuses from one request to the next.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>

#include "base/failure.h"

namespace slotgraph {

constexpr int kMostAxes = 8;

// A truth value is the float 0 or 1. Integers have 64 bits, and arithmetic is unsigned if any operand is.
enum class Type : uint8_t { kFloat, kSigned, kUnsigned, kCount };

[[noreturn]] void RefuseSize();

// Sizes or strides. They have 32 bits, since a single row's time goes largely into copying them.
struct Axes {
  int rank = 0;
  int32_t of[kMostAxes] = {};

  Axes() {}
  Axes(std::initializer_list<int64_t> sizes) { for (const int64_t size : sizes) Add(size); }

  void Add(int64_t size) { Expect(rank < kMostAxes, "a value has too many axes"), Set(rank++, size); }
  void Set(int axis, int64_t size) {
    if ((of[axis] = size) != size) RefuseSize();
  }
  int64_t operator[](int axis) const { return of[axis]; }
  bool operator==(const Axes& other) const { return std::equal(of, of + rank, other.of, other.of + other.rank, std::equal_to()); }

  // Returns the number of values in an array of this shape, which is refused if they are too many.
  int64_t Count() const;
};

// A counted reference to some memory. All the references to it must stay on one thread at a time.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes);
  Memory(const Memory& other) : block_(other.block_) { if (block_) ++block_->references; }
  Memory(Memory&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  Memory& operator=(Memory other) noexcept { return std::swap(block_, other.block_), *this; }
  ~Memory() { if (block_ && !--block_->references) Recycle(block_); }

  char* data() const { return reinterpret_cast<char*>(block_ + 1); }

 private:
  struct alignas(64) Block {
    int references, size_class;
    Block* next;
  };
  friend struct IdleBlocks;

  static void Recycle(Block* block);

  Block* block_ = nullptr;
};

struct Tensor {
  char* data = nullptr;  // null until it has a value
  Memory memory;         // empty if the data is borrowed
  Type type = Type::kFloat;
  Axes shape, strides;   // the strides count values

  Tensor() {}
  Tensor(Type type, const Axes& shape) : type(type), shape(shape) { memory = Memory(shape.Count() * value_bytes()), data = memory.data(), Compact(); }
  Tensor(Type type, const Axes& shape, const void* borrowed) : type(type), shape(shape) {
    static int64_t nothing;
    data = static_cast<char*>(const_cast<void*>(borrowed ? borrowed : &nothing)), Compact();
  }

  int rank() const { return shape.rank; }
  int64_t size() const { return std::accumulate(shape.of, shape.of + rank(), int64_t{1}, std::multiplies()); }
  int64_t rows() const { return Expect(rank(), "a value has no rows"), shape[0]; }
  int64_t value_bytes() const { return type == Type::kFloat ? 4 : 8; }
  float* floats() const { return Expect(type == Type::kFloat, "integers stand for floats"), reinterpret_cast<float*>(data); }
  int64_t* integers() const { return Expect(type != Type::kFloat, "floats stand for integers"), reinterpret_cast<int64_t*>(data); }

  // Resolves an axis that may count from the end.
  int Axis(int64_t axis) const { return Expect(axis >= -rank() && axis < rank(), "an axis is out of range"), axis < 0 ? axis + rank() : axis; }

  // Returns a view that holds no reference, for another thread to read.
  Tensor Borrowed() const {
    Tensor view;
    return view.type = type, view.data = data, view.shape = shape, view.strides = strides, view;
  }

  // Returns a view of `count` entries of an axis.
  Tensor Sliced(int axis, int64_t first, int64_t count, int64_t step = 1) const {
    Tensor view = *this;
    view.data += count ? first * strides[axis] * value_bytes() : 0;
    return view.shape.Set(axis, count), view.strides.Set(axis, strides[axis] * (count > 1 ? step : 1)), view;
  }

  bool is_contiguous() const {
    for (int64_t axis = rank() - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
      if (shape[axis] > 1 && strides[axis] != stride) return false;
    }
    return true;
  }

  Tensor Contiguous() const { return is_contiguous() ? *this : Copied(); }
  Tensor Copied() const;
  Tensor Reshaped(const Axes& other) const;
  Tensor Broadcast(const Axes& larger) const;
  void CopyTo(const Tensor& other) const;

 private:
  void Compact() {
    strides.rank = rank();
    for (int64_t axis = rank() - 1, stride = 1; axis >= 0; stride *= shape[axis--]) strides.of[axis] = stride;
  }
};

Axes BroadcastShapes(const Axes& first, const Axes& second);

// Steps through tensors that broadcast to one shape, a run of the innermost axis at a time.
template <size_t N>
class Walk {
 public:
  Walk(const Axes& shape, const std::array<const Tensor*, N>& tensors) {
    for (const Tensor* each : tensors) Expect(each->rank() <= shape.rank, "shapes do not broadcast");
    for (int back = 1; back <= shape.rank; ++back) {
      const int64_t size = shape[shape.rank - back];
      bool continues = rank_ > 0;
      for (size_t at = 0; at < N; ++at) {
        const int axis = tensors[at]->rank() - back;
        const bool repeats = axis < 0 || tensors[at]->shape[axis] == 1;
        Expect(repeats || tensors[at]->shape[axis] == size, "shapes do not broadcast");
        steps_[rank_][at] = repeats ? 0 : tensors[at]->strides[axis];
        continues = continues && steps_[rank_][at] == steps_[rank_ - 1][at] * sizes_[rank_ - 1];
      }
      is_empty_ |= !size;
      if (size > 1) continues ? sizes_[rank_ - 1] *= size : sizes_[rank_++] = size;
    }
    for (; rank_ < 2; ++rank_) sizes_[rank_] = 1, steps_[rank_].fill(1);
  }

  int64_t count() const { return sizes_[0]; }
  int64_t step(size_t tensor) const { return steps_[0][tensor]; }

  // Calls run(starts) with where each tensor's run starts.
  template <typename Run>
  void Each(Run run) const {
    int64_t done[kMostAxes + 1] = {};
    std::array<int64_t, N> starts = {};
    for (int axis = 1; axis < rank_ && !is_empty_;) {
      std::array<int64_t, N> own = starts;
      for (int64_t left = sizes_[1]; left; --left) {
        run(own);
        for (size_t at = 0; at < N; ++at) own[at] += steps_[1][at];
      }
      for (axis = 2; axis < rank_; done[axis++] = 0) {
        const bool wraps = ++done[axis] == sizes_[axis];
        for (size_t at = 0; at < N; ++at) starts[at] += steps_[axis][at] * (wraps ? 1 - sizes_[axis] : 1);
        if (!wraps) break;
      }
    }
  }

 private:
  int rank_ = 0;  // the axes are merged where they can be, and the innermost comes first
  bool is_empty_ = false;
  int64_t sizes_[kMostAxes + 1];
  std::array<int64_t, N> steps_[kMostAxes + 1];
};

}  // namespace slotgraph
