// OLMo 2 and 3, whose norms follow their blocks, and OLMoE. All normalise queries and keys across the heads.
#include "models/stack.h"

namespace sluice::models {
namespace {

void olmo2(Stack& s, const Config& /*config*/) {
  s.attention.qk_norm = nn::Attention::QkNorm::whole;
  s.norms = {"", "post_attention_layernorm", "", "post_feedforward_layernorm"};
}

void olmo3(Stack& s, const Config& c) {
  olmo2(s, c);
  s.usually_slides = [](int layer) { return (layer + 1) % 4 != 0; };
  s.vary = [](nn::Attention::Variant& attention, int) { attention.rope.local = attention.slides; };
}

void olmoe(Stack& s, const Config& c) {
  s.attention.qk_norm = nn::Attention::QkNorm::whole;
  s.use_experts([c](const Weights& layer) { return nn::Moe::from(layer / "mlp", c, /*renormalise=*/false); });
}

}  // namespace

Families olmo() {
  return {
      {{"Olmo2ForCausalLM"}, stacked(olmo2), R"({"rms_norm_eps": 1e-5})"},
      {{"Olmo3ForCausalLM"}, stacked(olmo3), R"({"rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 5e5})"},
      {{"OlmoeForCausalLM"}, stacked(olmoe), R"({"rms_norm_eps": 1e-5})"}};
}

}  // namespace sluice::models
