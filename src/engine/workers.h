#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace sluice {

// Threads that help their caller through a batch of jobs, and sleep otherwise. They start when first needed.
class Workers {
 public:
  explicit Workers(int most) : most_(most) {}

  // Returns when job(0) to job(count - 1) have. A job must not throw.
  void run(int count, const std::function<void(int)>& job);

 private:
  void serve(const std::stop_token& stop);
  void take_jobs(std::unique_lock<std::mutex>& lock);

  int most_;
  std::mutex mutex_;
  std::condition_variable_any posted_, finished_;
  const std::function<void(int)>* job_ = nullptr;
  int unstarted_ = 0;
  int unfinished_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace sluice
