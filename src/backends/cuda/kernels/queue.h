#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "backends/cuda/kernels/step_counts.h"
#include "base/portable.h"

// Kept apart from the kernels' arguments, so that a change to one kernel does not recompile the GEMMs.
namespace sluice::cuda {

struct ReadoutResult;

// Throws Error unless `status` is success.
void check(cudaError_t status, const char* doing);

// What a launch needs beside its arguments.
struct Queue {
  cudaStream_t stream = nullptr;
  bool overlap = false;       // programmatic dependent launch
  uint64_t* stamp = nullptr;  // receives the time at which the predecessor ended
  StepCounts counts;          // sizes the grids of prefill kernels, which no graph holds
  // In pinned memory.
  const std::byte* inbox = nullptr;
  ReadoutResult* outbox = nullptr;
  Token* decoded_tokens = nullptr;  // if the host wants them
};

}  // namespace sluice::cuda
