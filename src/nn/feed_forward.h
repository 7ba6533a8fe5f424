#pragma once

#include <optional>

#include "nn/tensor.h"

namespace sluice::nn {

// The config's hidden_act.
Activation activation_of(const Config& config);

// down(activation(gate x) * (up x)), or without a gate in its layout, down(activation(up x))
struct Mlp {
  Weights weights;
  int inner = 0;
  Activation activation = Activation::silu;
  bool bias = false;
  Weights::MlpLayout layout;

  static Mlp from(const Weights& weights, const Config& config, const Weights::MlpLayout& layout = {});

  Branch operator()(const Normed& x) const;
};

// A mixture of MLPs, of which a router chooses a few for each token.
struct Moe {
  enum class Shared : uint8_t {
    none,
    gated,  // shared_expert, behind a sigmoid gate
    plain,  // shared_experts
  };

  Weights weights;
  int experts = 0;
  int top_k = 0;
  int inner = 0;
  Activation activation = Activation::silu;
  bool renormalise = true;
  op::Moe::Routing routing;
  bool selection_bias = false;
  std::vector<float> gains;  // of each expert's weight
  Shared shared = Shared::none;
  int shared_inner = 0;
  bool bias = false;  // stacked, with gate and up interleaved
  Weights::MlpLayout layout;

  // With a softmax router. `renormalise` holds where the config is silent.
  static Moe from(const Weights& weights, const Config& config, bool renormalise, Shared shared = Shared::none);

  // DeepSeek's: scaled weights, groups of experts and a plain shared one. V3's router is `sigmoid`.
  static Moe grouped(const Weights& weights, const Config& config, bool sigmoid);

  // Without `scores`, its router reads `x` too.
  Branch operator()(const Normed& x, const std::optional<Tensor>& scores = {}) const;

  // Scores from a router that is more than a product with the experts' input.
  Tensor route(const Weights& router, const Normed& x) const;
};

// Qwen's configs may keep some layers dense, and DeepSeek's the first few.
bool has_experts(const Config& config, int layer);

}  // namespace sluice::nn
