#include "engine/workers.h"

#include <algorithm>

namespace sluice {

void Workers::run(int count, const std::function<void(int)>& job) {
  while (std::ssize(threads_) < std::min(most_, count - 1)) {
    threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  }
  std::unique_lock lock(mutex_);
  job_ = &job;
  unstarted_ = unfinished_ = count;
  if (count > 1) posted_.notify_all();
  take_jobs(lock);
  finished_.wait(lock, [&] { return unfinished_ == 0; });
}

void Workers::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return unstarted_ > 0; })) take_jobs(lock);
}

void Workers::take_jobs(std::unique_lock<std::mutex>& lock) {
  while (unstarted_ > 0) {
    const int index = --unstarted_;
    lock.unlock();
    (*job_)(index);
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_one();
  }
}

}  // namespace sluice
