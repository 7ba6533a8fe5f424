#pragma once

#include <span>
#include <vector>

#include "backends/cuda/kernels/copy.h"

namespace sluice::cuda {

// The launches for a step's copies: one, unless it has hundreds. `folded` has Row::folded for each slot, which is part
// of a slot's state and is copied here.
std::vector<CopyBatch> plan_copies(const Step& step, std::span<int> folded);

}  // namespace sluice::cuda
