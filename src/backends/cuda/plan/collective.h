#pragma once

#include <optional>

#include "backends/cuda/plan/scheduler.h"

namespace sluice::cuda {

// If the head is split, has its GEMM write a share instead of `logits`, and returns the launch that makes those.
std::optional<GatherLogits> redirect_share(const op::Head& head, GemmSegment& logits, Scheduler& scheduler);

}  // namespace sluice::cuda
