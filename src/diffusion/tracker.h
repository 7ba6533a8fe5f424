#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <stop_token>

#include "diffusion/pipeline.h"

namespace sluice::diffusion {

// Turns each stage's own count into the Progress of a job, and notices a request to stop.
class Tracker {
 public:
  Tracker(int steps, std::function<void(const Progress&)> report, std::stop_token stop)
      : steps_(steps), report_(std::move(report)), stop_(std::move(stop)) {}

  // Each of these may throw Cancelled.
  void pause() const;
  void encoding(int done, int total) const;
  void denoising(int done);
  void decoding(int done, int total) const;

 private:
  using Clock = std::chrono::steady_clock;

  void report(std::string_view stage, int done, int total, double work) const;

  int steps_;
  std::function<void(const Progress&)> report_;
  std::stop_token stop_;
  Clock::time_point first_step_;
  std::optional<double> step_seconds_;
};

}  // namespace sluice::diffusion
