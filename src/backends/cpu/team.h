#pragma once

#include <algorithm>
#include <utility>

#include "backends/cpu/lookahead.h"
#include "backends/cpu/reservation.h"
#include "backends/cpu/thread_pool.h"

namespace sluice::cpu {

// An array within a block of memory, such as a thread's scratch.
template <typename T>
struct Local {
  int64_t offset = 0;

  T* in(std::byte* block) const { return reinterpret_cast<T*>(block + offset); }
};

// Appends one to a block of `used` bytes.
template <typename T>
Local<T> take(int64_t& used, int64_t count) {
  return {std::exchange(used, used + round_up(count * int64_t{sizeof(T)}, kCacheLineBytes))};
}

// Threads, each with scratch memory of its own.
class Team {
 public:
  Team(int threads, int64_t scratch_bytes)
      : lookahead_(threads),
        pool_(threads, [this](int thread) { return lookahead_.fetch(thread); }),
        stride_(scratch_bytes),
        scratch_(threads * scratch_bytes) {}

  ThreadPool& pool() { return pool_; }
  Lookahead& lookahead() { return lookahead_; }
  std::byte* scratch(int thread) const { return scratch_.data() + thread * stride_; }

  // Calls body(task, scratch) for each task in [0, tasks).
  template <typename Body>
  void run(int tasks, const Body& body) {
    pool_.run(tasks, [&](int task, int thread) { body(task, scratch(thread)); });
  }

  // Calls body(row, scratch) for rows of about `width` floats, in tasks long enough to be worth handing out.
  template <typename Body>
  void for_each_row(int rows, int64_t width, const Body& body) {
    const auto height = static_cast<int>(ceil_div(kTaskFloats, width));
    run(ceil_div(rows, height), [&](int task, std::byte* scratch) {
      for (int row = task * height; row < std::min(rows, (task + 1) * height); ++row) body(row, scratch);
    });
  }

 private:
  static constexpr int64_t kTaskFloats = 4096;

  Lookahead lookahead_;
  ThreadPool pool_;
  int64_t stride_;
  Reservation scratch_;
};

}  // namespace sluice::cpu
