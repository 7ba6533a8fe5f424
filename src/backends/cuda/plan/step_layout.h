#pragma once

#include <span>

#include "backends/cuda/gpu.h"
#include "backends/cuda/kernels/step_view.h"
#include "runtime/backend.h"

// How a step is described to the device.
namespace sluice::cuda {

// The shape that a step is planned and launched for. Kernels read the true counts from the StepView.
StepShape bucket_of(const StepShape& shape);

class StepLayout {
 public:
  // `attention_blocks` is how many blocks decode attention launches for each key range.
  StepLayout(const Gpu& gpu, const StepShape& bucket, int slots, int attention_blocks);

  int parallel_ranges() const { return parallel_ranges_; }
  int max_ranges() const { return parallel_ranges_ + bucket_.decode_rows; }
  int max_chunks() const { return bucket_.prefill_rows / kChunkRows + max_prefills_; }
  int bytes() const { return bytes_; }
  StepView view(const void* base) const;

  // Describes `step` in `inbox`. `folded` has Row::folded for each slot, and is moved past the step.
  StepCounts write(const Step& step, std::span<int> folded, std::byte* inbox) const;

 private:
  StepShape bucket_;
  int parallel_ranges_;
  int max_prefills_;
  int query_tile_rows_;
  int bytes_ = 0;
};

}  // namespace sluice::cuda
