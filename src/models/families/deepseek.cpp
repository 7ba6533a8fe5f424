// Latent attention and grouped experts: DeepSeek V2 and V3, and Kimi-Linear, most of whose mixers are recurrent.
#include <algorithm>

#include "models/stack.h"
#include "nn/latent_attention.h"
#include "nn/recurrent.h"

namespace sluice::models {
namespace {

template <bool kSigmoid>
void latent(Stack& s, const Config& c) {
  s.mix = [c](const Weights& layer, int) { return nn::LatentAttention{layer / "self_attn", c}; };
  s.use_experts([c](const Weights& layer) { return nn::Moe::grouped(layer / "mlp", c, kSigmoid); });
}

bool attends(const Config& c, int layer) {
  if (const std::vector<std::string> kinds = c.texts("layer_types"); !kinds.empty()) {
    if (layer >= std::ssize(kinds) || (kinds[layer] != "full_attention" && kinds[layer] != "linear_attention")) {
      c.refuse("layer_types", "it must list every layer as linear_attention or full_attention");
    }
    return kinds[layer] == "full_attention";
  }
  // These lists count from 1.
  const Config linear = c.child("linear_attn_config");
  const auto lists = [&](const char* key) { return std::ranges::count(linear.integers(key), layer + 1) > 0; };
  if (lists("kda_layers") == lists("full_attn_layers")) {
    linear.refuse("kda_layers", "every layer must be either there or in full_attn_layers");
  }
  return lists("full_attn_layers");
}

nn::KimiDeltaAttention delta_attention(const Weights& module, const Config& c) {
  const auto setting = [&](const char* released, const char* saved) {
    return c.has("linear_attn_config") ? c.child("linear_attn_config").count(released) : c.count(saved);
  };
  return {.weights = module,
          .heads = setting("num_heads", "linear_num_heads"),
          .head_dim = setting("head_dim", "linear_head_dim"),
          .conv_width = setting("short_conv_kernel_size", "linear_conv_kernel_dim"),
          .norm = nn::Norm::Options::rms(c)};
}

void kimi_linear(Stack& s, const Config& c) {
  c.choice("hidden_act", {"silu", "swish"});
  if (!c.flag("mla_use_nope", true)) c.refuse("mla_use_nope", "this family has no rotary positions");
  s.mix = [c](const Weights& layer, int index) -> nn::Sublayer {
    if (attends(c, index)) return nn::LatentAttention{layer / "self_attn", c, /*rotates=*/false};
    return delta_attention(layer / "self_attn", c);
  };
  // transformers saves a dense layer under the name of the sparse ones.
  s.feed_forward = [c](const Weights& layer, int) {
    return nn::Mlp::from(layer / ((layer / "block_sparse_moe.down_proj").has_matrix() ? "block_sparse_moe" : "mlp"), c);
  };
  s.use_experts([c](const Weights& layer) {
    nn::Moe moe = nn::Moe::grouped(layer / "block_sparse_moe", c, /*sigmoid=*/true);
    moe.layout = Weights::kNumbered;
    return moe;
  });
}

}  // namespace

Families deepseek() {
  return {
      {{"DeepseekV2ForCausalLM"}, stacked(latent<false>), R"({"q_lora_rank": 1536, "n_shared_experts": 2})"},
      {{"DeepseekV3ForCausalLM"},
       stacked(latent<true>),
       R"({"q_lora_rank": 1536, "n_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
               "first_k_dense_replace": 3, "num_nextn_predict_layers": 1})"},
      {{"KimiLinearForCausalLM"},
       stacked(kimi_linear),
       R"({"rms_norm_eps": 1e-5, "n_shared_experts": 1, "routed_scaling_factor": 2.446, "first_k_dense_replace": 1})",
       {{"max_position_embeddings", "model_max_length"}}}};
}

}  // namespace sluice::models
