#pragma once

#include <memory>

#include "runtime/group.h"
#include "runtime/program.h"

namespace sluice::ranks {

// Leaves a member its run of the layers. Each stage broadcasts what is read beyond it, and all of them run what comes
// before and after the layers, and the drafter. So each knows the sampled tokens and accepted drafts by itself.
void keep_stage(Program& program, const std::shared_ptr<Group>& stages);

}  // namespace sluice::ranks
