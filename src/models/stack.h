#pragma once

#include "models/family.h"
#include "nn/attention.h"
#include "nn/feed_forward.h"

namespace sluice::models {

// The usual language model: an embedding, layers of a mixer and a feed-forward block, a norm and a head. It starts as
// Llama, and a family changes what it has otherwise.
struct Stack {
  using Block = std::function<nn::Sublayer(const Weights& layer, int index)>;

  // The modules of nn::Layer's norms; empty for one that it lacks.
  struct NormNames {
    std::string_view pre_mix = "input_layernorm", post_mix;
    std::string_view pre_feed_forward = "post_attention_layernorm", post_feed_forward;
  };

  explicit Stack(const Source& from);

  Source source;
  Weights body;
  nn::LmHead head;  // its table_gain is the embedding's
  nn::Norm::Options norm;
  NormNames norms;

  // Unless there is a `mix`, each layer has this attention, after `vary` has changed it for that layer.
  nn::Attention::Variant attention;
  std::function<bool(int index)> usually_slides = [](int) { return true; };
  std::function<void(nn::Attention::Variant&, int index)> vary;
  std::optional<float> score_scale;
  float score_cap = 0;
  Block mix;

  Block feed_forward;
  int deepstack = 0;  // how many of the first layers are followed by an addition of image features

  // Gives the layers these experts, but for those that the config keeps dense.
  void use_experts(const std::function<nn::Moe(const Weights& layer)>& experts);

  nn::Tensor embed() const;
  nn::Attention attention_of(const Weights& layer, int index) const;
  nn::Layer layer(const Weights& weights, int index) const;
  Trunk finish(nn::Tensor x) const;
  Trunk record() const;  // all of these in turn
};

// A Family::record that applies `change` to Llama.
std::function<Trunk(const Source&)> stacked(const std::function<void(Stack&, const Config& text)>& change);

}  // namespace sluice::models
