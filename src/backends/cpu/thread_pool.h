#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "backends/cpu/reservation.h"

namespace sluice::cpu {

// Where a thread's run of a region's tasks starts.
constexpr int share_start(int tasks, int thread, int threads) {
  return static_cast<int>((int64_t{thread} * tasks + threads - 1) / threads);
}

// A counter whose waiters spin briefly, then sleep.
class Signal {
 public:
  uint32_t value() const { return value_.load(); }
  void raise();
  void wait_past(uint32_t seen) const;
  void sleep_past(uint32_t seen) const { value_.wait(seen); }  // for a long wait

 private:
  alignas(kCacheLineBytes) std::atomic<uint32_t> value_ = 0;
};

// Runs parallel regions for one calling thread, which takes part as thread 0. A region ends when its tasks are done,
// not when every thread has arrived, so a thread that has lost its core delays only the task that it holds.
// Threads are not pinned: that gained nothing on an idle machine, and halved the speed beside a busy process.
class ThreadPool {
 public:
  // A thread that waits calls this until it returns false. Each call should take well under a microsecond.
  using Pastime = std::function<bool(int thread)>;

  explicit ThreadPool(int threads, Pastime pastime = nullptr);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread), which must not throw, for each task in [0, tasks). Each thread walks a run of
  // neighbouring tasks, then takes what the others have left.
  template <typename Body>
  void run(int tasks, const Body& body) {
    run_erased(tasks, &body,
               [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(8) Range {
    int32_t begin = 0;
    int32_t end = 0;
  };

  struct alignas(kCacheLineBytes) Share {
    std::atomic<Range> unclaimed;
  };

  void run_erased(int tasks, const void* body, Call call);
  void serve(int thread);
  void work(int thread);
  void wait(const Signal& signal, uint32_t seen, int thread) const;

  std::vector<Share> shares_;
  Pastime pastime_;
  // Read only by a thread that holds a task, during which they cannot change.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(kCacheLineBytes) std::atomic<int> unfinished_ = 0;
  Signal started_, finished_;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> helpers_;
};

// Makes this thread round results below 2^-126 to zero, which some processors take a hundred cycles to compute with.
void flush_subnormals();

}  // namespace sluice::cpu
