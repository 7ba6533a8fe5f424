#pragma once

namespace sluice {

// The share of recent trials that succeeded. As they fade, it returns to what is assumed without any.
class Rate {
 public:
  void add(bool success, double trials = 1) {
    successes_ += success ? 1 : 0;
    trials_ += trials;
  }

  // `memory` is the number of calls after which a trial counts about a third.
  void fade(double memory) {
    successes_ -= successes_ / memory;
    trials_ -= trials_ / memory;
    if (trials_ < 1e-9) *this = {};  // subnormal numbers are slow
  }

  double over(double assumed) const { return (successes_ + kAssumedTrials * assumed) / (trials_ + kAssumedTrials); }

 private:
  static constexpr double kAssumedTrials = 4;

  double successes_ = 0;
  double trials_ = 0;
};

}  // namespace sluice
