#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace sluice {

// A progress bar over bytes on standard error. It appears only on a terminal, and only once the work has taken a while.
class ProgressBar {
 public:
  ProgressBar(std::string label, int64_t total_bytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // Safe to call from any thread.
  void advance(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::mutex mutex_;
  std::string label_;
  int64_t total_;
  int64_t done_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_ = start_;
};

}  // namespace sluice
