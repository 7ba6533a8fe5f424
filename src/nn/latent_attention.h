#pragma once

#include "nn/tensor.h"

namespace sluice::nn {

// Multi-head latent attention, whose queries may pass through a low rank too.
struct LatentAttention {
  Weights weights;
  Config config;
  bool rotates = true;

  Branch operator()(const Normed& x) const;
};

}  // namespace sluice::nn
