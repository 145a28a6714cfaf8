// Allocates, reshapes and copies tensors.
#include "scoring/program/tensor.h"

#include <cstring>

namespace slotgraph {
namespace {

// A fuzzer should find a read past a block's end, and not run out of memory.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr int64_t kMostValues = 1 << 16, kMostIdleBytes = 0;
#else
constexpr int64_t kMostValues = INT32_MAX, kMostIdleBytes = 32 << 20;
#endif

thread_local bool has_ended = false;

template <typename Value>
void CopyValues(const Tensor& from, const Tensor& to) {
  const Walk<2> walk(to.shape, {&to, &from});
  walk.Each([&](const auto& starts) {
    Value* out = reinterpret_cast<Value*>(to.data) + starts[0];
    const Value* in = reinterpret_cast<const Value*>(from.data) + starts[1];
    if (walk.step(0) == 1 && walk.step(1) == 1 && walk.count() > 4) return void(std::memcpy(out, in, walk.count() * sizeof(Value)));
    for (int64_t at = 0; at < walk.count(); ++at) out[at * walk.step(0)] = in[at * walk.step(1)];
  });
}

}  // namespace

// The blocks that a thread has finished with. The C library would hand large ones back to the system, and each request
// would then fault their pages in again.
struct IdleBlocks {
  Memory::Block* by_size[64] = {};
  int64_t bytes = 0;

  ~IdleBlocks() {
    has_ended = true;
    for (Memory::Block* block : by_size) {
      while (block) operator delete(std::exchange(block, block->next), std::align_val_t{64});
    }
  }
};

static thread_local IdleBlocks idle;

Memory::Memory(size_t bytes) {
  const int size_class = 64 - __builtin_clzll((bytes - (bytes > 0)) | 63);
  const bool may_idle = int64_t{1} << size_class <= kMostIdleBytes;
  if (IdleBlocks& own = idle; own.by_size[size_class]) {
    block_ = std::exchange(own.by_size[size_class], own.by_size[size_class]->next);
    own.bytes -= int64_t{1} << size_class;
  } else {
    block_ = static_cast<Block*>(operator new(sizeof(Block) + (may_idle ? size_t{1} << size_class : bytes), std::align_val_t{64}));
  }
  *block_ = {1, size_class, nullptr};
}

void Memory::Recycle(Block* block) {
  const int64_t bytes = int64_t{1} << block->size_class;
  if (has_ended || idle.bytes + bytes > kMostIdleBytes) return operator delete(block, std::align_val_t{64});
  IdleBlocks& own = idle;
  own.bytes += bytes;
  block->next = std::exchange(own.by_size[block->size_class], block);
}

void RefuseSize() { throw Failure(Failure::kTooLarge, "the request needs an array of over 2**31 values; send fewer rows, or shorter lists"); }

int64_t Axes::Count() const {
  int64_t count = 1, bound = 1;
  for (int axis = 0; axis < rank; ++axis) {
    Expect(of[axis] >= 0, "a size is negative");
    if ((bound *= std::max(of[axis], 1)) > kMostValues) RefuseSize();
    count *= of[axis];
  }
  return count;
}

Tensor Tensor::Copied() const {
  Tensor copy(type, shape);
  return CopyTo(copy), copy;
}

void Tensor::CopyTo(const Tensor& other) const {
  Expect(value_bytes() == other.value_bytes(), "floats and integers are mixed");
  type == Type::kFloat ? CopyValues<float>(*this, other) : CopyValues<int64_t>(*this, other);
}

Tensor Tensor::Reshaped(const Axes& other) const {
  if (other == shape) return *this;
  Expect(other.Count() == size(), "a reshape changes the size");
  // The rows may lie apart, or all be one, if they stay rows.
  const bool keeps_rows = rank() && other.rank && shape[0] == other[0] && shape[0] && Borrowed().Sliced(0, 0, 1).is_contiguous();
  Tensor view = keeps_rows ? *this : Contiguous();
  view.shape = other, view.Compact();
  if (keeps_rows) view.strides.of[0] = strides[0];
  return view;
}

Tensor Tensor::Broadcast(const Axes& larger) const {
  Expect(BroadcastShapes(shape, larger) == larger, "shapes do not broadcast");
  Tensor view = *this;
  view.shape = view.strides = larger;
  for (int axis = 0, own = rank() - larger.rank; axis < larger.rank; ++axis, ++own) view.strides.of[axis] = own < 0 || shape[own] == 1 ? 0 : strides[own];
  return view;
}

Axes BroadcastShapes(const Axes& first, const Axes& second) {
  if (first.rank < second.rank) return BroadcastShapes(second, first);
  Axes both = first;
  for (int axis = first.rank - second.rank, own = 0; own < second.rank; ++axis, ++own) {
    Expect(both[axis] == 1 || second[own] == 1 || both[axis] == second[own], "shapes do not broadcast");
    if (both[axis] == 1) both.of[axis] = second[own];
  }
  return both.Count(), both;
}

}  // namespace slotgraph
