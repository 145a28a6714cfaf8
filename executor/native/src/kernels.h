// The embedding kernels, as XLA FFI handlers. executor/lowering/native_kernels.py calls them, and
// executor/lowering/xla_kernels.py says what they compute.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphPull);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphRowGradients);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphPush);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SlotgraphReserve);
