#pragma once

#include <memory>

#include "runtime/group.h"

namespace sluice::ranks {

// The GPUs of some ranks, joined by NCCL, which is loaded on first use. Every member must call.
std::shared_ptr<Group> join_gpus(Group& hosts);

}  // namespace sluice::ranks
