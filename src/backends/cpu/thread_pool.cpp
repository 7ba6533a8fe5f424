#include "backends/cpu/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <chrono>

namespace sluice::cpu {
namespace {

// Most waits end within the first. The second spans the gap between steps, with the core on offer to other threads.
constexpr std::chrono::microseconds kSpinTime{20};
constexpr std::chrono::microseconds kYieldTime{300};

void relax() {
#ifdef __x86_64__
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void flush_subnormals() {
#ifdef __x86_64__
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
}

void Signal::raise() {
  ++value_;
  value_.notify_all();
}

void Signal::wait_past(uint32_t seen) const {
  if (value() != seen) return;
  const auto start = std::chrono::steady_clock::now();
  while (value() == seen) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < kSpinTime) {
      relax();
    } else if (waited < kYieldTime) {
      std::this_thread::yield();
    } else {
      sleep_past(seen);
    }
  }
}

ThreadPool::ThreadPool(int threads, Pastime pastime) : shares_(threads), pastime_(std::move(pastime)) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { serve(thread); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  started_.raise();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run_erased(int tasks, const void* body, Call call) {
  if (tasks <= 1) {
    if (tasks == 1) call(body, 0, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint32_t finished = finished_.value();
  for (int thread = 0; thread < threads(); ++thread) {
    const Range share{share_start(tasks, thread, threads()), share_start(tasks, thread + 1, threads())};
    shares_[thread].unclaimed.store(share, std::memory_order_release);
  }
  started_.raise();
  work(0);
  wait(finished_, finished, 0);
}

void ThreadPool::wait(const Signal& signal, uint32_t seen, int thread) const {
  while (pastime_ && signal.value() == seen && pastime_(thread)) continue;
  signal.wait_past(seen);
}

void ThreadPool::serve(int thread) {
  flush_subnormals();
  for (uint32_t seen = started_.value(); !stopping_; seen = started_.value()) {
    work(thread);
    wait(started_, seen, thread);
  }
}

void ThreadPool::work(int thread) {
  int done = 0;
  for (int i = 0; i < threads(); ++i) {
    std::atomic<Range>& unclaimed = shares_[(thread + i) % threads()].unclaimed;
    for (Range range = unclaimed.load(); range.begin < range.end;) {
      // The owner takes from the front and the others from the back, so that the owner's reads stay sequential.
      const Range rest = i == 0 ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
      if (!unclaimed.compare_exchange_weak(range, rest)) continue;
      call_(body_, i == 0 ? range.begin : rest.end, thread);
      ++done;
      range = rest;
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.raise();
}

}  // namespace sluice::cpu
