#pragma once

#include <optional>
#include <string_view>

#include "nn/norm.h"
#include "nn/rope.h"

namespace sluice::nn {

// Grouped-query attention, from its projections of the input to the one of its result.
struct Attention {
  enum class QkNorm : uint8_t {
    none,
    shared,       // of each head, all with one scale
    whole,        // of all heads together
    each_head,    // with a scale of [heads, head_dim]
    each_module,  // the same, stored as q_layernorm.norms.0 and so on
  };

  // What a family fixes, where its configs are silent.
  struct Variant {
    QkNorm qk_norm = QkNorm::none;
    Norm::Options norm;
    bool gated = false;
    bool rotates = true;
    bool interleaved = false;
    Rope::Variant rope;
    bool slides = false;      // over the config's sliding_window
    bool output_bias = true;  // if attention_bias gives the other projections one
    bool sinks = false;
    bool normalises_values = false;  // without a scale
    bool keys_are_values = false;    // before their norms
    std::optional<int> head_dim, kv_heads;
    std::string_view fused = "qkv_proj", output = "o_proj";
    bool transposed = false;
  };

  Attention(Weights module, const Config& config, Variant family);

  Weights weights;
  Variant variant;
  bool bias = false;
  op::Attention op;  // what the config says of it, which a family may change

  Branch operator()(const Normed& x) const;

 private:
  Tensor project_input(const Normed& x) const;
  Tensor normalise_across_heads(Tensor qkv) const;
};

// Whether a layer is a sliding one by the config's layer_types, or without those, if it has a window and `usually` is.
bool slides(const Config& config, int layer, bool usually = true);

// The index of the newest Attention op.
int last_attention(const Program& program);

}  // namespace sluice::nn
