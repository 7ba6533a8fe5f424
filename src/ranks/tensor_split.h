#pragma once

#include <memory>

#include "runtime/group.h"
#include "runtime/program.h"

namespace sluice::ranks {

// One member's share of every layer. A projection into a split value keeps some of its rows. One out of it keeps some
// columns, and a Collective adds the members' results. Throws Indivisible, or Error if no number of members would do.
Program split_layers(const Program& whole, const std::shared_ptr<Group>& group, bool expert_parallel);

// Leaves a member its share of the vocabulary in each Head.
void split_heads(Program& program, const std::shared_ptr<Group>& group);

}  // namespace sluice::ranks
