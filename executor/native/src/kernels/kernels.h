// Declares the kernels as XLA FFI handlers. executor/kernels/cpu.py calls them, and executor/kernels/xla.py says what
// they compute.
#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace slotgraph {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Numbers = ffi::Span<const int64_t>;
using Reals = ffi::Span<const double>;

// Returns a buffer's values, or null if it is empty, which stands for an absent operand.
inline const float* Optional(const Floats& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

// Returns a result's memory, and from 4 MB on asks for huge pages, as NumPy does. A large step's temporaries are new
// memory in every window, and with small pages their faults can take a tenth of its time.
inline float* ToFill(const Floats& result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(result.typed_data());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + result.size_bytes()) & -kHugePage;
  if (result.size_bytes() >= 2 * kHugePage) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  return result.typed_data();
}

XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphPull);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphDecays);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphRowGradients);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphCheckRowGradients);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphPush);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphWiden);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphNarrow);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphReserve);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphSumsOfSquares);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphUpdateDense);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphLayer);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphLayerGradient);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphMoments);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphMomentsGradient);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphMirroredProducts);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphMirroredProductsGradient);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphAttend);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphAttention);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphAttentionGradient);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphRunInLanes);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphTakeItems);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphCombineItems);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphRecur);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphRecurGradient);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphUnpack);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphPublish);

// Returns whether SlotgraphPublish has filled this mailbox, after waiting a millisecond at most.
bool WaitForMail(const int32_t* mailbox);

}  // namespace slotgraph
