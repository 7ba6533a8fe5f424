#pragma once

#include "backends/cuda/plan/gemm_tiling.h"

namespace sluice::cuda {

// What a tiling would take, good for comparing tilings of one problem.
double estimated_seconds(const Gpu& gpu, const GemmProblem& problem, const GemmTiling& tiling);

}  // namespace sluice::cuda
