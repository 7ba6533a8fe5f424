#pragma once

#include <variant>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/begin_step.h"
#include "backends/cuda/kernels/collective.h"
#include "backends/cuda/kernels/gdn.h"
#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/kernels/mamba.h"
#include "backends/cuda/kernels/moe.h"
#include "backends/cuda/kernels/norm.h"
#include "backends/cuda/kernels/offload.h"
#include "backends/cuda/kernels/rows.h"
#include "backends/cuda/kernels/sample.h"
#include "backends/cuda/kernels/signals.h"

// The arguments of every kernel, as plain data that the planner fills without CUDA. Each family has its header.
//
// Launches overlap (programmatic dependent launch). Before a kernel waits for its predecessor it writes nothing that
// another launch of the step uses, and reads only weights, the step, and what earlier steps left. A kernel normally
// admits its successor after that wait, which then may also read whatever was written before this one. Short kernels
// admit theirs at once, so that the GEMM behind them is loading meanwhile.
namespace sluice::cuda {

using Kernel =
    std::variant<BeginStep, Exchange, GatherLogits, Embed, Join, Stage, ReorderInputs, Gemm, RoundInputs, RoundWeights,
                 Route, ActivateExperts, ExpertStrips, Experts, Combine, AttentionDecode, AttentionMerge,
                 AttentionPrepare, AttentionPrefill, AttentionStore, GdnDecode, GdnPrefill, Norm, Pool, AttentionWide,
                 Latent, Mamba, HandOver, TakeBack, FetchExperts, Sample, Convolve, GroupNorm, Snake>;

}  // namespace sluice::cuda
