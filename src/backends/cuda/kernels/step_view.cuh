#pragma once

#include "backends/cuda/kernels/primitives.cuh"
#include "backends/cuda/kernels/step_view.h"

// Looks up what only the device knows of a row.
namespace sluice::cuda {

__device__ __forceinline__ int position_of(const StepView& step, int slot, int offset) {
  return __ldcg(&step.runs[slot].position) + offset;
}

__device__ __forceinline__ int position_of(const StepView& step, const Row& row) {
  return position_of(step, row.slot, row.offset);
}

__device__ __forceinline__ Token token_at(const Run& run, int offset) {
  Token token = __ldcg(run.tokens + offset);
  while (token == kDraft && offset > 0) token = __ldcg(run.tokens + --offset);
  return token;
}

__device__ __forceinline__ Token token_of(const StepView& step, const Row& row) {
  return row.token >= 0 ? row.token : token_at(step.runs[row.slot], row.offset);
}

}  // namespace sluice::cuda
