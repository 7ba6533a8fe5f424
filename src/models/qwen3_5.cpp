// Qwen3-Next, 3.5, 3.6 and 3.8: gated delta net layers with periodic full attention; dense or MoE feed-forward.
#include "models/family.h"
#include "nn/attention.h"
#include "nn/drafters.h"
#include "nn/feed_forward.h"
#include "nn/gated_delta_net.h"

namespace sluice::models {
namespace {

nn::RmsNorm::Options norm(const Config& c) { return nn::RmsNorm::Options::from(c, /*zero_centred=*/true); }

std::vector<std::string> layer_types(const Config& c) {
  const int count = c.count("num_hidden_layers");
  std::vector<std::string> kinds = c.texts("layer_types");
  if (kinds.empty()) {
    const int interval = c.count("full_attention_interval", 4);
    for (int i = 1; i <= count; ++i) kinds.emplace_back(i % interval == 0 ? "full_attention" : "linear_attention");
  }
  if (std::ssize(kinds) != count) c.refuse("num_hidden_layers", "layer_types lists another number of layers");
  return kinds;
}

nn::Sublayer mixer(const Weights& layer, const Config& c, std::string_view kind) {
  if (kind == "linear_attention") {
    const bool interleaved = c.text("model_type", "") == "qwen3_next";
    return nn::GatedDeltaNet{layer / "linear_attn", nn::GatedDeltaNet::Options::from(c, interleaved)};
  }
  if (kind != "full_attention") c.refuse("layer_types", "each layer must be linear_attention or full_attention");
  const nn::Attention::Variant variant{
      .qk_norm = norm(c), .gated = c.flag("attn_output_gate", true), .rotary_share = 0.25};
  return nn::Attention{layer / "self_attn", nn::Attention::Options::from(c, variant)};
}

nn::Layer layer(const Weights& w, const Config& c, std::string_view kind) {
  const auto experts = c.has("num_experts") ? std::optional(nn::Moe::Variant{.shared = true}) : std::nullopt;
  return {.pre_mix = {w / "input_layernorm", norm(c)},
          .mix = mixer(w, c, kind),
          .pre_feed_forward = {w / "post_attention_layernorm", norm(c)},
          .feed_forward = nn::feed_forward(w / "mlp", c, experts)};
}

Program record(const Weights& root, const Config& top) {
  (root / "model.visual").skip();
  (root / "mtp").skip();

  // A text model that was saved out of a multimodal one has a flat config, yet keeps the nested names.
  const Weights nested = root / "model.language_model";
  const Weights w = top.has("text_config") || (nested / "embed_tokens").has_matrix() ? nested : root / "model";
  const Config c = text_config(top);
  std::vector<nn::Layer> layers;
  for (const std::string& kind : layer_types(c)) {
    layers.push_back(layer(w / "layers" / static_cast<int>(layers.size()), c, kind));
  }
  return nn::decoder({w / "embed_tokens", c.size("vocab_size"), c.size("hidden_size")}, layers, {w / "norm", norm(c)},
                     {root / "lm_head", top.flag("tie_word_embeddings", c.flag("tie_word_embeddings", false))});
}

void add_mtp(Program& program, const Weights& w, const Config& c) {
  nn::add_mtp(program, {.token_norm = {w / "pre_fc_norm_embedding", norm(c)},
                        .hidden_norm = {w / "pre_fc_norm_hidden", norm(c)},
                        .join = w / "fc",
                        .layer = layer(w / "layers" / 0, c, "full_attention"),
                        .norm = {w / "norm", norm(c)}});
}

}  // namespace

Families qwen3_5() {
  return {{{"Qwen3NextForCausalLM", "Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM",
            "Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"},
           record,
           {},
           add_mtp}};
}

}  // namespace sluice::models
