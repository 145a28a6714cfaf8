// Taking one step's inputs out of a window's packed array. As XLA's slices they would be many tasks that are
// ready at once, and XLA then moves the step to another thread, which takes longer than the copies do.
#include <cstring>

#include "kernels.h"

namespace slotgraph {
namespace {

ffi::Error Unpack(Ints packed, Ints step, ffi::RemainingRets inputs, Numbers starts) {
  const int32_t* words = packed.typed_data() + *step.typed_data() * packed.dimensions()[1];
  for (size_t at = 0; at < inputs.size(); ++at) {
    auto input = inputs.get<ffi::AnyBuffer>(at).value();
    if (const size_t bytes = input->size_bytes()) std::memcpy(input->untyped_data(), words + starts[at], bytes);
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphUnpack, Unpack,
                              ffi::Ffi::Bind().Arg<Ints>().Arg<Ints>().RemainingRets().Attr<Numbers>("starts"));

}  // namespace slotgraph
