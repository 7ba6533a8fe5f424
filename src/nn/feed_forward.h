#pragma once

#include "nn/tensor.h"

namespace sluice::nn {

// down(silu(gate x) * (up x))
struct GatedMlp {
  struct Options {
    int inner = 0;

    static Options from(const Config& config);
  };

  Weights weights;
  Options options;

  Branch operator()(const Normed& x) const;
};

// A softmax-routed mixture of gated MLPs, beside one shared expert behind a sigmoid gate.
struct Moe {
  struct Options {
    int experts = 0;
    int top_k = 0;
    bool renormalise = true;
    int inner = 0;
    int shared_inner = 0;

    static Options from(const Config& config);
  };

  Weights weights;
  Options options;

  Branch operator()(const Normed& x) const;
};

}  // namespace sluice::nn
