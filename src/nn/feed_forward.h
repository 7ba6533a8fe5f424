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

// A softmax-routed mixture of gated MLPs.
struct Moe {
  struct Variant {
    bool renormalise = true;  // where the config is silent
    bool shared = false;      // there is also a shared expert, behind a sigmoid gate
  };

  struct Options {
    int experts = 0;
    int top_k = 0;
    bool renormalise = true;
    int inner = 0;
    int shared_inner = 0;

    static Options from(const Config& config, const Variant& variant);
  };

  Weights weights;
  Options options;

  Branch operator()(const Normed& x) const;
};

// A Moe if there are `experts`, and otherwise a GatedMlp.
Sublayer feed_forward(const Weights& weights, const Config& config, const std::optional<Moe::Variant>& experts);

}  // namespace sluice::nn
