// GLM-4, which rotates half of each head: the first release, the one with norms after its blocks, and the MoE.
#include "models/stack.h"

namespace sluice::models {
namespace {

void first(Stack& s, const Config& /*config*/) {
  s.attention.output_bias = false;
  s.attention.interleaved = true;
}

void sandwiched(Stack& s, const Config& c) {
  first(s, c);
  s.norms.post_mix = "post_self_attn_layernorm";
  s.norms.post_feed_forward = "post_mlp_layernorm";
}

void with_experts(Stack& s, const Config& c) {
  s.attention.output_bias = false;
  if (c.flag("use_qk_norm", false)) s.attention.qk_norm = nn::Attention::QkNorm::shared;
  s.use_experts([c](const Weights& layer) { return nn::Moe::grouped(layer / "mlp", c, /*sigmoid=*/true); });
}

}  // namespace

Families glm() {
  constexpr std::string_view kDense =
      R"({"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": true, "rms_norm_eps": 1.5625e-7})";
  return {{{"GlmForCausalLM"}, stacked(first), kDense},
          {{"Glm4ForCausalLM"}, stacked(sandwiched), kDense},
          {{"Glm4MoeForCausalLM"},
           stacked(with_experts),
           R"({"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "n_shared_experts": 1, "first_k_dense_replace": 1,
               "num_nextn_predict_layers": 1})"}};
}

}  // namespace sluice::models
