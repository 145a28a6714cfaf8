// Taking one step's inputs out of their stacks. As XLA's slices they would be many tasks that are ready at
// once, and XLA then moves the step to another thread, which takes longer than the copies do.
#include <cstring>

#include "kernels.h"

namespace slotgraph {
namespace {

ffi::Error Unstack(Ints step, ffi::RemainingArgs stacks, ffi::RemainingRets inputs) {
  for (size_t at = 0; at < stacks.size(); ++at) {
    const auto* stack = static_cast<const char*>(stacks.get<ffi::AnyBuffer>(at)->untyped_data());
    auto input = inputs.get<ffi::AnyBuffer>(at).value();
    if (const size_t bytes = input->size_bytes()) std::memcpy(input->untyped_data(), stack + *step.typed_data() * bytes, bytes);
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphUnstack, Unstack, ffi::Ffi::Bind().Arg<Ints>().RemainingArgs().RemainingRets());

}  // namespace slotgraph
