#pragma once

#include <memory>

#include "ranks/orders.h"

namespace sluice::ranks {

// Makes this rank's groups, with MPI or with NCCL, and tells rank 0 of its hardware. Every rank must call it.
std::shared_ptr<const Station> take_station(World& world, const Topology& topology, std::unique_ptr<Backend> backend);

// For rank 0: each replica as one back end, which takes whole programs. Its sizes are those of one rank, and hold for
// all of them.
std::vector<std::unique_ptr<Backend>> replicas_of(const std::shared_ptr<const Station>& station);

}  // namespace sluice::ranks
