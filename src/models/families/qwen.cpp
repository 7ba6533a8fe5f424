// Qwen2 and Qwen3, dense or with experts, and the language model of Qwen3-VL.
#include "models/stack.h"

namespace sluice::models {
namespace {

void slide_in_later_layers(Stack& s, const Config& c) {
  s.usually_slides = [first = c.number("max_window_layers", 28)](int layer) { return layer >= first; };
}

void qwen2(Stack& s, const Config& c) {
  s.attention.output_bias = false;
  slide_in_later_layers(s, c);
}

void qwen2_moe(Stack& s, const Config& c) {
  s.attention.output_bias = false;
  s.usually_slides = [end = c.number("max_window_layers", 28)](int layer) { return layer % 2 == 0 && layer < end; };
  s.use_experts([c](const Weights& layer) {
    return nn::Moe::from(layer / "mlp", c, /*renormalise=*/false, nn::Moe::Shared::gated);
  });
}

void qwen3(Stack& s, const Config& c) {
  s.attention.qk_norm = nn::Attention::QkNorm::shared;
  slide_in_later_layers(s, c);
}

void qwen3_moe(Stack& s, const Config& c) {
  s.attention.qk_norm = nn::Attention::QkNorm::shared;
  s.use_experts([c](const Weights& layer) { return nn::Moe::from(layer / "mlp", c, /*renormalise=*/false); });
}

void qwen3_vl(Stack& s, const Config& /*config*/) {
  s.body = s.source.body({"model.language_model", "language_model", "model"});
  s.attention.qk_norm = nn::Attention::QkNorm::shared;
  if (!s.source.images) return;
  s.attention.rope.sections = {24, 20, 20};
  s.deepstack = static_cast<int>(s.source.top.child("vision_config").integers("deepstack_visual_indexes").size());
}

void qwen3_vl_moe(Stack& s, const Config& c) {
  qwen3_vl(s, c);
  s.use_experts([c](const Weights& layer) {
    nn::Moe moe = nn::Moe::from(layer / "mlp", c, /*renormalise=*/true);
    moe.layout.transposed = true;
    return moe;
  });
}

}  // namespace

Families qwen() {
  constexpr std::string_view kSecond = R"({"qkv_bias": true, "use_sliding_window": false, "sliding_window": 4096})";
  constexpr std::string_view kVision = R"({"head_dim": 128, "rope_theta": 5e5})";
  return {{{"Qwen2ForCausalLM"}, stacked(qwen2), kSecond, {{"attention_bias", "qkv_bias"}}},
          {{"Qwen2MoeForCausalLM"}, stacked(qwen2_moe), kSecond, {{"attention_bias", "qkv_bias"}}},
          {{"Qwen3ForCausalLM"},
           stacked(qwen3),
           R"({"head_dim": 128, "use_sliding_window": false, "sliding_window": 4096})"},
          {{"Qwen3MoeForCausalLM"}, stacked(qwen3_moe), R"({"use_sliding_window": false, "sliding_window": 4096})"},
          {.architectures = {"Qwen3VLForConditionalGeneration"},
           .record = stacked(qwen3_vl),
           .defaults = kVision,
           .has_tower = true},
          {.architectures = {"Qwen3VLMoeForConditionalGeneration"},
           .record = stacked(qwen3_vl_moe),
           .defaults = R"({"rope_theta": 5e5})",
           .has_tower = true}};
}

}  // namespace sluice::models
