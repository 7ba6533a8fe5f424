#pragma once

#include "backends/cpu/reservation.h"
#include "backends/cpu/thread_pool.h"

namespace sluice::cpu {

// Threads, each with scratch memory of its own.
class Team {
 public:
  Team(int threads, int64_t scratch_bytes)
      : pool_(threads), stride_(scratch_bytes), scratch_(threads * scratch_bytes) {}

  ThreadPool& pool() { return pool_; }
  std::byte* scratch(int thread) const { return scratch_.data() + thread * stride_; }

  // Calls body(task, scratch) for each task in [0, tasks).
  template <typename Body>
  void run(int tasks, const Body& body) {
    pool_.run(tasks, [&](int task, int thread) { body(task, scratch(thread)); });
  }

 private:
  ThreadPool pool_;
  int64_t stride_;
  Reservation scratch_;
};

}  // namespace sluice::cpu
