// Llama and its kin: attention and a gated MLP, or a mixture of them, in every layer.
#include "models/family.h"
#include "nn/attention.h"
#include "nn/decoder.h"
#include "nn/feed_forward.h"

namespace sluice::models {
namespace {

// How a family differs from Llama.
struct Traits {
  bool qk_norm = false;
  std::optional<nn::Moe::Variant> experts;
  bool skips_rotations = false;
  bool has_multipliers = false;
  bool tied = false;  // where the config is silent
};

// Despite its name, no_rope_layers holds 1 for a layer that rotates.
bool rotates(const Config& c, int layer) {
  const std::vector<int> flags = c.integers("no_rope_layers");
  if (flags.empty()) return (layer + 1) % c.count("no_rope_layer_interval", 4) != 0;
  if (layer >= std::ssize(flags)) c.refuse("no_rope_layers", "it must list every layer");
  return flags[layer] != 0;
}

Program record(const Traits& traits, const Weights& root, const Config& c, bool tied) {
  for (const std::string& kind : c.texts("layer_types")) {
    if (kind != "full_attention" && (kind != "sliding_attention" || !nn::sliding_window(c))) {
      c.refuse("layer_types", "each layer must be full_attention, or sliding_attention with a sliding_window");
    }
  }
  const auto multiplier = [&](std::string_view key) {
    return traits.has_multipliers ? static_cast<float>(c.positive(key, 1)) : 1;
  };
  // Granite multiplies every branch by this. Dividing the stream by it is the same, since only norms read the stream.
  const float branch_gain = multiplier("residual_multiplier");
  auto norm = nn::RmsNorm::Options::from(c, /*zero_centred=*/false);
  auto attention = nn::Attention::Options::from(c, {.qk_norm = traits.qk_norm ? std::optional(norm) : std::nullopt});
  norm.eps /= branch_gain * branch_gain;
  if (traits.has_multipliers) attention.score_scale = multiplier("attention_multiplier");

  const Weights w = root / "model";
  std::vector<nn::Layer> layers;
  for (int i = 0, count = c.count("num_hidden_layers"); i < count; ++i) {
    const Weights l = w / "layers" / i;
    const bool unrotated = traits.skips_rotations && !rotates(c, i);
    layers.push_back({.pre_mix = {l / "input_layernorm", norm},
                      .mix = nn::Attention{l / "self_attn", unrotated ? attention.unrotated() : attention},
                      .pre_feed_forward = {l / "post_attention_layernorm", norm},
                      .feed_forward = nn::feed_forward(l / "mlp", c, traits.experts)});
  }
  return nn::decoder({w / "embed_tokens", c.size("vocab_size"), c.size("hidden_size"),
                      multiplier("embedding_multiplier") / branch_gain},
                     layers, {w / "norm", norm}, {root / "lm_head", tied, 1 / multiplier("logits_scaling")});
}

auto with(const Traits& traits) {
  return [=](const Weights& root, const Config& c) {
    return record(traits, root, c, c.flag("tie_word_embeddings", traits.tied));
  };
}

// The text model of Mistral Small 3.1 and Ministral 3. A stored head is used even if it is declared tied.
Program record_mistral3(const Weights& root, const Config& top) {
  for (const char* part : {"vision_tower", "multi_modal_projector"}) (root / part).skip();
  const Config c = text_config(top);
  c.choice("model_type", {"mistral", "ministral3"});
  return record({}, root / "language_model", c, top.flag("tie_word_embeddings", c.flag("tie_word_embeddings", true)));
}

}  // namespace

Families llama() {
  return {
      {{"LlamaForCausalLM", "MistralForCausalLM", "MinistralForCausalLM", "Ministral3ForCausalLM", "Phi3ForCausalLM"},
       with({})},
      {{"Mistral3ForConditionalGeneration"}, record_mistral3},
      {{"MixtralForCausalLM"},
       with({.experts = nn::Moe::Variant{}}),
       {{".mlp.", ".block_sparse_moe."}, {".gate_proj", ".w1"}, {".down_proj", ".w2"}, {".up_proj", ".w3"}}},
      {{"Qwen3ForCausalLM"}, with({.qk_norm = true})},
      {{"Qwen3MoeForCausalLM"}, with({.qk_norm = true, .experts = nn::Moe::Variant{.renormalise = false}})},
      {{"SmolLM3ForCausalLM"}, with({.skips_rotations = true, .tied = true})},
      {{"GraniteForCausalLM"}, with({.has_multipliers = true})},
      {{"GraniteMoeForCausalLM"},
       with({.experts = nn::Moe::Variant{}, .has_multipliers = true}),
       {{".mlp.gate", ".block_sparse_moe.router.layer"},
        {".mlp.experts.gate_up_proj", ".block_sparse_moe.input_linear.weight"},
        {".mlp.experts.down_proj", ".block_sparse_moe.output_linear.weight"}}}};
}

}  // namespace sluice::models
