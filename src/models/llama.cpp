// Llama: attention and a gated MLP in every layer. Qwen3 adds a norm on each head's query and key.
#include "models/family.h"
#include "nn/attention.h"
#include "nn/decoder.h"
#include "nn/feed_forward.h"

namespace sluice::models {
namespace {

Program record(const Weights& root, const Config& c) {
  for (const std::string& kind : c.texts("layer_types")) {
    if (kind != "full_attention") c.refuse("layer_types", "this architecture runs only full_attention layers");
  }
  const auto norm = nn::RmsNorm::Options::from(c, /*zero_centred=*/false);
  const bool is_qwen3 = c.texts("architectures").front() == "Qwen3ForCausalLM";
  const auto attention = nn::Attention::Options::from(c, {.qk_norm = is_qwen3 ? std::optional(norm) : std::nullopt});
  const auto mlp = nn::GatedMlp::Options::from(c);

  const Weights w = root / "model";
  std::vector<nn::Layer> layers;
  for (int i = 0, count = c.count("num_hidden_layers"); i < count; ++i) {
    const Weights l = w / "layers" / i;
    layers.push_back({.pre_mix = {l / "input_layernorm", norm},
                      .mix = nn::Attention{l / "self_attn", attention},
                      .pre_feed_forward = {l / "post_attention_layernorm", norm},
                      .feed_forward = nn::GatedMlp{l / "mlp", mlp}});
  }
  return nn::decoder({w / "embed_tokens", c.size("vocab_size"), c.size("hidden_size")}, layers, {w / "norm", norm},
                     {root / "lm_head", c.flag("tie_word_embeddings", false)});
}

}  // namespace

Family llama() { return {{"LlamaForCausalLM", "Qwen3ForCausalLM"}, record}; }

}  // namespace sluice::models
