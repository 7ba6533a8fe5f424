#pragma once

#include <memory>

#include "backends/cpu/planner.h"

namespace sluice::cpu {

// Packs the weights. Steps then run on the executor's own threads.
std::unique_ptr<Executor> make_executor(std::unique_ptr<Planner> planner);

}  // namespace sluice::cpu
