// Sharing a kernel's work with XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace slotgraph {

// Calls body(task) for each task. The caller works too, and waits only for tasks that another thread has
// begun, so a busy pool can neither deadlock it nor slow it down. Tasks must write apart from each other.
template <typename Body>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t tasks, const Body& body) {
  struct Progress {
    std::atomic<int64_t> begun{0}, finished{0};
  };
  const auto progress = std::make_shared<Progress>();  // a helper may start after we have returned
  const auto work = [progress, tasks, &body] {
    for (int64_t task; (task = progress->begun++) < tasks; ++progress->finished) body(task);
  };
  for (int64_t helper = std::min(pool.num_threads(), tasks / 2); helper > 1; --helper) {
    pool.Schedule([work] { work(); });
  }
  work();
  while (progress->finished < tasks) std::this_thread::yield();
}

// Calls body(begin, end) over [0, count), in ranges of about 256 kB of memory traffic.
template <typename Body>
void ParallelRanges(xla::ffi::ThreadPool& pool, int64_t count, int64_t total_floats, const Body& body) {
  const int64_t tasks = 1 + total_floats / (1 << 16);
  ParallelFor(pool, tasks, [&](int64_t task) { body(count * task / tasks, count * (task + 1) / tasks); });
}

}  // namespace slotgraph
