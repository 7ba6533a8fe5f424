#pragma once

#include <memory>

#include "ranks/topology.h"
#include "runtime/group.h"
#include "runtime/program.h"

namespace sluice::ranks {

// The ranks with which one exchanges values. A group that would have one member may be null.
struct Groups {
  std::shared_ptr<Group> tensor;   // the shares of its stage
  std::shared_ptr<Group> stages;   // the same share of each stage
  std::shared_ptr<Group> replica;  // every share of every stage
};

// What one rank runs of a model. Touches no weights. If the model does not divide, the error names the sizes that do.
Program part_of(const Program& whole, const Topology& topology, const Groups& groups);

// The same for planning alone: its collectives cannot run.
Program part_of(const Program& whole, const Topology& topology, int rank);

}  // namespace sluice::ranks
