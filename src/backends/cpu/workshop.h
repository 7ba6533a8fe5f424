#pragma once

#include <memory>

#include "backends/cpu/planner.h"

namespace sluice::cpu {

// These two refuse what the machine cannot give.
const Kernels& chosen_kernels(const Options& options);
int chosen_threads(const Options& options);

// A plan with the memory and the threads that it runs on. Making one packs the weights.
struct Workshop {
  explicit Workshop(std::unique_ptr<Planner> plan);

  const std::unique_ptr<Planner> planner;
  Reservation arena, pages, window_pages, states;
  Team team;
  Frame frame;
};

}  // namespace sluice::cpu
