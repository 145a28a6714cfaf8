// A pool of helper threads for the kernels' tasks. XLA's own threads go to sleep so soon that waking one takes longer
// than half of a small kernel; these stay awake from one kernel of a step to the next.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include <pthread.h>
#ifdef __linux__
#include <sched.h>
#endif

namespace slotgraph {

// A parallel loop: `count` tasks that any number of threads claim, one at a time.
class Tasks {
 public:
  template <typename Body>
  Tasks(int64_t count, const Body& body)
      : count_(count), last_(count), body_(&body),
        run_([](const void* its_body, int64_t task) { (*static_cast<const Body*>(its_body))(task); }) {}

  bool Left() const { return begun_ < count_; }

  // Runs tasks until none is left. The caller and the helpers start from opposite ends, so that a thread tends to get
  // the same rows in each kernel.
  void Work(bool from_start) {
    while (begun_++ < count_) run_(body_, from_start ? first_++ : --last_);
  }

  std::atomic<int> helpers{0};
  std::fenv_t arithmetic;  // the caller's floating-point mode, since XLA flushes denormals

 private:
  const int64_t count_;
  std::atomic<int64_t> begun_{0}, first_{0}, last_;
  const void* body_;
  void (*run_)(const void*, int64_t);
};

class ThreadPool {
 public:
  // Returns the process's pool. It is never destroyed, since its threads may outlast the process's clean-up.
  static ThreadPool& Get() {
    // A forked child gets a new pool, since it has none of the threads. Setting the affinity of one of them would set
    // the child's own.
    static ThreadPool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; }), new ThreadPool);
    return *pool;
  }

  // Runs the tasks on the caller and on helpers. The caller waits only for tasks that a helper has begun. It never
  // yields, which on a busy machine would cost it a whole time slice.
  void Run(Tasks& tasks, int64_t helpers) {
    std::fegetenv(&tasks.arithmetic);
    for (int64_t waking = Post(tasks, helpers); waking > 0; --waking) wake_.notify_one();
    tasks.Work(true);
    {
      const std::lock_guard lock(mutex_);
      open_.erase(std::find(open_.begin(), open_.end(), &tasks));
    }
    for (const auto until = Clock::now() + kCallersPatience; tasks.helpers;) {
      if (Clock::now() > until) std::this_thread::sleep_for(std::chrono::microseconds(1));
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kCallersPatience{200}, kHelpersPatience{50};

  // Offers the tasks to the helpers, and returns how many of them to wake.
  int64_t Post(Tasks& tasks, int64_t helpers) {
    const std::lock_guard lock(mutex_);
    try {
      while (static_cast<int64_t>(threads_.size()) < helpers) threads_.emplace_back([this] { Help(); });
    } catch (const std::system_error&) {  // fewer threads give the same results
    }
    if (!threads_.empty() && !is_helper_) KeepOffThisCore(threads_.front());
    open_.push_back(&tasks);
    ++posted_;
    return std::min(sleeping_, helpers + sleeping_ - static_cast<int64_t>(threads_.size()));
  }

  // Keeps a helper off the caller's core. With few cores, Linux often wakes it there, and takes milliseconds to move
  // it.
  void KeepOffThisCore([[maybe_unused]] std::thread& helper) {
#ifdef __linux__
    const int core = sched_getcpu();
    cpu_set_t others;
    if (core < 0 || core == avoided_core_ || sched_getaffinity(0, sizeof others, &others)) return;
    CPU_CLR(core, &others);
    pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);
    avoided_core_ = core;
#endif
  }

  void Help() {
    is_helper_ = true;
    for (uint64_t seen = 0;;) {
      // Yielding leaves the core to the feed's threads whenever they have work.
      const auto until = Clock::now() + kHelpersPatience;
      while (posted_ == seen && Clock::now() < until) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      ++sleeping_;
      wake_.wait(lock, [&] { return posted_ != seen; });
      --sleeping_;
      const auto found = std::find_if(open_.begin(), open_.end(), [](Tasks* each) { return each->Left(); });
      if (found == open_.end()) {
        seen = posted_;
        continue;
      }
      Tasks& tasks = **found;
      ++tasks.helpers;
      lock.unlock();
      std::fesetenv(&tasks.arithmetic);
      tasks.Work(false);
      --tasks.helpers;
    }
  }

  static inline thread_local bool is_helper_ = false;  // a helper's task may run tasks of its own
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Tasks*> open_;
  std::atomic<uint64_t> posted_{0};
  std::vector<std::thread> threads_;
  int64_t sleeping_ = 0;
  int avoided_core_ = -1;
};

}  // namespace slotgraph
