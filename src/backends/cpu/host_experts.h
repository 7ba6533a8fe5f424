#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/backend.h"

namespace sluice::cpu {

// The routed experts of some layers, for a device that has no room for them. Each layer has op::Moe::scores and its
// residual is left out. The thread that calls `mix` takes part in the work.
class HostExperts {
 public:
  using Layers = std::vector<const op::Moe*>;

  static int64_t bytes(const Layers& layers, int most_rows, const Options& options = {});

  // Packs the weights. `precision` is one for the CPU.
  HostExperts(const Layers& layers, const Precision& precision, int most_rows, const Options& options = {});
  ~HostExperts();

  void mix(int layer, int rows, const float* x, const float* scores, float* y);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice::cpu
