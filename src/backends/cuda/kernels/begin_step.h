#pragma once

#include "backends/cuda/kernels/step_view.h"

// The first kernel of a step.
namespace sluice::cuda {

struct Queue;

// Copies the step to the device, starts each sequence's Run from its slot's Cursor, and zeroes the sums of squares.
struct BeginStep {
  std::byte* step = nullptr;
  int step_bytes = 0;  // the RunStarts follow these in the inbox
  int sequences = 0;
  int log_entries = 0;
  Cursor* cursors = nullptr;
  Run* runs = nullptr;
  double* squares = nullptr;
  int64_t square_count = 0;
};

void launch(const BeginStep& arguments, const Queue& queue);

}  // namespace sluice::cuda
