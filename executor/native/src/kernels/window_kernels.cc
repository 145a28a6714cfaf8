// Kernels that unpack a step's inputs from its window's packed array, and publish early results into it.
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include "kernels/kernels.h"
#include "kernels/parallel.h"

namespace slotgraph {
namespace {

// Copies one step's inputs out of the packed array. As XLA slices, they would be many tasks that are ready at once, and
// XLA would then move the step to another thread, which takes longer than the copies do.
ffi::Error Unpack(ffi::ThreadPool pool, Ints packed, Ints step, ffi::RemainingRets inputs, Numbers starts) {
  const int64_t size = packed.dimensions()[1], tasks = std::min(TasksFor(size), pool.num_threads());
  const int32_t* words = packed.typed_data() + *step.typed_data() * size;
  // Each thread takes its share of every input, which is about what it goes on to read.
  ParallelFor(pool, tasks, [&](int64_t task) {
    for (size_t at = 0; at < inputs.size(); ++at) {
      auto input = inputs.get<ffi::AnyBuffer>(at).value();
      const Range own = EvenPart(input->size_bytes() / sizeof(int32_t), 16, task, tasks);
      if (own.size() > 0) {
        std::memcpy(static_cast<int32_t*>(input->untyped_data()) + own.begin, words + starts[at] + own.begin, own.size() * sizeof(int32_t));
      }
    }
  });
  return ffi::Error::Success();
}

// Never destroyed, since a step may outlast the process's clean-up.
std::mutex& mail_mutex = *new std::mutex;
std::condition_variable& mail_arrived = *new std::condition_variable;

// Copies values into the mailbox, and wakes the host. The mailbox starts at starts[0] with a word that says that it is
// full. XLA never reads that part of the array, and keeps the array alive. The update waits for the flag that is passed
// through. Values that have no start are not copied, but are waited for.
ffi::Error Publish(Ints packed, ffi::RemainingArgs values, ffi::Result<ffi::Buffer<ffi::PRED>>, Numbers starts) {
  for (size_t at = 0; at + 1 < starts.size(); ++at) {
    const auto value = values.get<ffi::AnyBuffer>(at).value();
    if (value.size_bytes()) std::memcpy(packed.typed_data() + starts[at + 1], value.untyped_data(), value.size_bytes());
  }
  {
    const std::lock_guard lock(mail_mutex);
    packed.typed_data()[starts[0]] = 1;
  }
  mail_arrived.notify_all();
  return ffi::Error::Success();
}

}  // namespace

bool WaitForMail(const int32_t* mailbox) {
  std::unique_lock lock(mail_mutex);
  return mail_arrived.wait_for(lock, std::chrono::milliseconds(1), [=] { return *mailbox != 0; });
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphPublish, Publish,
                              ffi::Ffi::Bind().Arg<Ints>().RemainingArgs().Ret<ffi::Buffer<ffi::PRED>>().Attr<Numbers>("starts"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(SlotgraphUnpack, Unpack,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Ints>().Arg<Ints>().RemainingRets().Attr<Numbers>("starts"));

}  // namespace slotgraph
