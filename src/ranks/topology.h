#pragma once

namespace sluice::ranks {

// How processes share the work, named after vLLM's flags. Ranks are numbered by replica, then by stage, then by share,
// so that those which exchange the most are neighbours.
struct Topology {
  int tensor = 1;    // shares of each layer
  int pipeline = 1;  // stages, each a run of layers
  int replicas = 1;
  bool expert_parallel = false;  // a share has some of the experts, instead of some of each

  int per_replica() const { return tensor * pipeline; }
  int ranks() const { return per_replica() * replicas; }

  int share_of(int rank) const { return rank % tensor; }
  int stage_of(int rank) const { return rank / tensor % pipeline; }
  int replica_of(int rank) const { return rank / per_replica(); }
};

}  // namespace sluice::ranks
