// Parallel loops that share a kernel's work among the cores. XLA's thread pool only says how many threads to use.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/range.h"
#include "base/thread_pool.h"
#include "xla/ffi/api/ffi.h"

namespace slotgraph {

// Calls body(task) for each task, in parallel. No two tasks may write the same memory.
template <typename Body>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, const Body& body) {
  const int64_t helpers = std::min(pool.num_threads(), count) - 1;
  Tasks tasks(count, body);
  helpers > 0 ? ThreadPool::Get().Run(tasks, helpers) : tasks.Work(true);
}

// Returns how many tasks to split this many floats into. Each is about 128 kB of memory traffic.
constexpr int64_t TasksFor(int64_t floats) { return 1 + floats / (1 << 15); }

// Calls body(range) over [0, count).
template <typename Body>
void ParallelRanges(xla::ffi::ThreadPool& pool, int64_t count, int64_t total_floats, const Body& body) {
  const int64_t tasks = TasksFor(total_floats);
  ParallelFor(pool, tasks, [&](int64_t task) { body(EvenPart(count, 1, task, tasks)); });
}

}  // namespace slotgraph
