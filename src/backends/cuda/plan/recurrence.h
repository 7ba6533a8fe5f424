#pragma once

#include "backends/cuda/plan/scheduler.h"

// What the planners of the delta rules and of Mamba-2 share.
namespace sluice::cuda {

// What decoding moves of a checkpoint and its log: the mean over a period of the log, were every draft accepted.
void tally_logged_state(const op::GatedDelta& delta, int log_floats, const Scheduler& scheduler, Tally& tally);

OpPlanner place_mamba(const op::GatedDelta& delta, Layout& layout);

}  // namespace sluice::cuda
