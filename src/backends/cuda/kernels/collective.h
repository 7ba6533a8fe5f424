#pragma once

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"
#include "runtime/group.h"

// Each of these queues a collective, then a kernel that finishes its work. NCCL takes no part in the overlap of
// launches, so that kernel starts only after it.
namespace sluice::cuda {

struct Queue;

// See op::Collective.
struct Exchange {
  Group* group = nullptr;
  int root = -1;  // of a broadcast
  StepView step;
  int rows = 0;
  int width = 0;
  Bf16* exchanged = nullptr;  // in place
  const Bf16* residual = nullptr;
  Bf16* output = nullptr;
  Staging norm;
};

// Puts the members' shares of the logits side by side.
struct GatherLogits {
  Group* group = nullptr;
  int readouts = 0;
  int share_bytes = 0, row_bytes = 0;  // multiples of 16
  std::byte* shares = nullptr;         // [members, readouts, share_bytes]
  std::byte* logits = nullptr;         // [readouts, row_bytes]
};

void launch(const Exchange& arguments, const Queue& queue);
void launch(const GatherLogits& arguments, const Queue& queue);

}  // namespace sluice::cuda
