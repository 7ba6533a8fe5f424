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

  // Packs the weights. `precision` is one for the CPU.
  HostExperts(const Layers& layers, const Precision& precision, int most_rows, const Options& options = {});
  ~HostExperts();

  // With a `forecast` of the next layer's scores for one row, threads that wait fetch the experts that it would choose.
  void mix(int layer, int rows, const float* x, const float* scores, const float* forecast, float* y);

  // The caller's part in that, between layers. It returns within a microsecond.
  void fetch_ahead();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice::cpu
