// Llama's kin with LayerNorm: Cohere, StableLM and StarCoder2.
#include "models/stack.h"

namespace sluice::models {
namespace {

using QkNorm = nn::Attention::QkNorm;

void cohere(Stack& s, const Config& c) {
  s.attention.norm = s.norm = nn::Norm::Options::layer(c, /*bias=*/false);
  s.norms.pre_feed_forward = "";  // the MLP runs beside attention
  s.attention.interleaved = true;
  if (c.flag("use_qk_norm", false)) s.attention.qk_norm = QkNorm::each_head;
  s.head.gain = static_cast<float>(c.positive("logit_scale", 0.0625));
}

void cohere2(Stack& s, const Config& c) {
  cohere(s, c);
  s.usually_slides = [period = c.count("sliding_window_pattern", 4)](int layer) { return (layer + 1) % period != 0; };
  s.vary = [](nn::Attention::Variant& attention, int) { attention.rotates = attention.slides; };
}

void stablelm(Stack& s, const Config& c) {
  s.attention.norm = s.norm = nn::Norm::Options::layer(c);
  if (c.flag("use_parallel_residual", false)) s.norms.pre_feed_forward = "";
  if (c.flag("qk_layernorm", false)) s.attention.qk_norm = QkNorm::each_module;
  s.attention.output_bias = false;
}

void starcoder2(Stack& s, const Config& c) {
  s.norm = nn::Norm::Options::layer(c);
  s.feed_forward = [c](const Weights& layer, int) { return nn::Mlp::from(layer / "mlp", c, {"", "c_fc", "c_proj"}); };
}

}  // namespace

Families layer_normed() {
  return {{{"CohereForCausalLM"}, stacked(cohere), R"({"tie_word_embeddings": true, "rope_theta": 5e5})"},
          {{"Cohere2ForCausalLM"}, stacked(cohere2), R"({"tie_word_embeddings": true, "sliding_window": 4096})"},
          {{"StableLmForCausalLM"},
           stacked(stablelm),
           R"({"partial_rotary_factor": 0.25})",
           {{"attention_bias", "use_qkv_bias"}}},
          {{"Starcoder2ForCausalLM"},
           stacked(starcoder2),
           R"({"tie_word_embeddings": true, "use_bias": true, "hidden_act": "gelu_pytorch_tanh"})",
           {{"attention_bias", "use_bias"}, {"mlp_bias", "use_bias"}, {"layer_norm_eps", "norm_epsilon"}}}};
}

}  // namespace sluice::models
