#pragma once

#include <vector>

namespace sluice::diffusion {

// Euler steps of rectified flow from noise, at time 0, to the clean sample, at time 1. The `levels` of noise are evenly
// spaced, with both ends, and then shifted towards noise (Esser et al., arXiv 2403.03206).
class Schedule {
 public:
  Schedule(int levels, double shift);

  int steps() const { return static_cast<int>(noise_.size()) - 1; }
  float time(int step) const { return 1 - noise_[step]; }
  float stride(int step) const { return noise_[step] - noise_[step + 1]; }  // a sample moves by this times its velocity

 private:
  std::vector<float> noise_;
};

}  // namespace sluice::diffusion
