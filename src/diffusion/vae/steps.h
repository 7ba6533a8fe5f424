#pragma once

#include <functional>
#include <vector>

#include "diffusion/runner.h"

namespace sluice::diffusion::vae {

// Steps of one sequence each, all as long, and what to do with their vectors.
struct Steps {
  int count = 0;
  std::function<Step(int index)> make;
  std::function<void(int index, const std::vector<float>& vectors)> use;
};

// Loads the program and runs them in order.
void run(const Runner& runner, const Program& program, const Steps& steps);

}  // namespace sluice::diffusion::vae
