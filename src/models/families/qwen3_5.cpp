// Qwen3-Next, 3.5, 3.6 and 3.8: gated delta net layers with periodic full attention; dense or MoE feed-forward.
#include "models/stack.h"
#include "nn/drafters.h"
#include "nn/recurrent.h"

namespace sluice::models {
namespace {

nn::Norm::Options norm(const Config& c) { return nn::Norm::Options::rms(c, /*zero_centred=*/true); }

bool attends(const Config& c, int layer) {
  const std::vector<std::string> kinds = c.texts("layer_types");
  if (kinds.empty()) return (layer + 1) % c.count("full_attention_interval", 4) == 0;
  if (std::ssize(kinds) != c.count("num_hidden_layers")) {
    c.refuse("num_hidden_layers", "layer_types lists another number of layers");
  }
  if (kinds[layer] != "linear_attention" && kinds[layer] != "full_attention") {
    c.refuse("layer_types", "each layer must be linear_attention or full_attention");
  }
  return kinds[layer] == "full_attention";
}

nn::Attention attention(const Weights& layer, const Config& c, bool images) {
  return {layer / "self_attn",
          c,
          {.qk_norm = nn::Attention::QkNorm::shared,
           .norm = norm(c),
           .gated = c.flag("attn_output_gate", true),
           .rope = {.share = 0.25, .sections = images ? std::vector{11, 11, 10} : std::vector<int>()}}};
}

nn::Sublayer feed_forward(const Weights& layer, const Config& c, int index) {
  if (!c.has("num_experts") || !nn::has_experts(c, index)) return nn::Mlp::from(layer / "mlp", c);
  return nn::Moe::from(layer / "mlp", c, /*renormalise=*/true, nn::Moe::Shared::gated);
}

void hybrid(Stack& s, const Config& c) {
  (s.source.root / "mtp").skip();
  // A text model that was saved out of a multimodal one has a flat config, yet keeps the nested names.
  if (s.source.top.has("text_config")) s.body = s.source.body({"model.language_model", "language_model"});
  s.norm = norm(c);
  s.mix = [c, images = s.source.images](const Weights& layer, int index) -> nn::Sublayer {
    if (attends(c, index)) return attention(layer, c, images);
    return nn::GatedDeltaNet{layer / "linear_attn", c, c.text("model_type", "") == "qwen3_next"};
  };
  s.feed_forward = [c](const Weights& layer, int index) { return feed_forward(layer, c, index); };
}

void add_mtp(Program& program, const Weights& w, const Config& c) {
  const Weights layer = w / "layers" / 0;
  nn::add_mtp(program, {.token_norm = {w / "pre_fc_norm_embedding", norm(c)},
                        .hidden_norm = {w / "pre_fc_norm_hidden", norm(c)},
                        .join = w / "fc",
                        .layer = {.pre_mix = {{layer / "input_layernorm", norm(c)}},
                                  .mix = attention(layer, c, /*images=*/false),
                                  .pre_feed_forward = {{layer / "post_attention_layernorm", norm(c)}},
                                  .feed_forward = feed_forward(layer, c, 0)},
                        .norm = {w / "norm", norm(c)}});
}

}  // namespace

Families qwen3_5() {
  return {{.architectures = {"Qwen3NextForCausalLM", "Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM",
                             "Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"},
           .record = stacked(hybrid),
           .has_tower = true,
           .add_mtp = add_mtp}};
}

}  // namespace sluice::models
