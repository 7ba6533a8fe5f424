// Llama and its nearest kin: Mistral, Phi-3, SmolLM3 and Granite.
#include "models/stack.h"

namespace sluice::models {
namespace {

void unchanged(Stack& /*stack*/, const Config& /*config*/) {}

void mixtral(Stack& s, const Config& c) {
  s.use_experts([c](const Weights& layer) {
    nn::Moe moe = nn::Moe::from(layer / "mlp", c, /*renormalise=*/true);
    moe.layout = Weights::kNumbered;
    return moe;
  });
}

// The text model of Mistral Small 3.1 and Ministral 3. A stored head is used even if it is declared tied.
void mistral3(Stack& s, const Config& c) {
  c.choice("model_type", {"mistral", "ministral3"});
  for (const char* part : {"vision_tower", "multi_modal_projector"}) (s.source.root / part).skip();
  s.body = s.source.root / "language_model.model";
  s.head.weights = s.source.root / "language_model.lm_head";
}

// Despite its name, no_rope_layers holds 1 for a layer that rotates.
bool rotates(const Config& c, int layer) {
  const std::vector<int> flags = c.integers("no_rope_layers");
  if (flags.empty()) return (layer + 1) % c.count("no_rope_layer_interval", 4) != 0;
  if (layer >= std::ssize(flags)) c.refuse("no_rope_layers", "it must list every layer");
  return flags[layer] != 0;
}

void smollm3(Stack& s, const Config& c) {
  s.usually_slides = [c](int layer) { return !rotates(c, layer); };
  s.vary = [c](nn::Attention::Variant& attention, int layer) { attention.rotates = rotates(c, layer); };
}

void granite(Stack& s, const Config& c) {
  const auto multiplier = [&](std::string_view key) { return static_cast<float>(c.positive(key, 1)); };
  // It multiplies every branch by this. Dividing the stream by it is the same, since only norms read the stream.
  const float branch_gain = multiplier("residual_multiplier");
  s.norm.eps /= branch_gain * branch_gain;
  s.head.table_gain = multiplier("embedding_multiplier") / branch_gain;
  s.head.gain = 1 / multiplier("logits_scaling");
  s.score_scale = multiplier("attention_multiplier");
}

void granite_moe(Stack& s, const Config& c) {
  granite(s, c);
  s.use_experts([c](const Weights& layer) { return nn::Moe::from(layer / "mlp", c, /*renormalise=*/true); });
}

}  // namespace

Families llama() {
  return {{{"LlamaForCausalLM", "Ministral3ForCausalLM"}, stacked(unchanged)},
          {{"MistralForCausalLM", "MinistralForCausalLM"}, stacked(unchanged), R"({"sliding_window": 4096})"},
          {{"Mistral3ForConditionalGeneration"}, stacked(mistral3), R"({"tie_word_embeddings": true})"},
          {.architectures = {"MixtralForCausalLM"},
           .record = stacked(mixtral),
           .defaults = R"({"rms_norm_eps": 1e-5, "rope_theta": 1e6})",
           .renames = {{".mlp.", ".block_sparse_moe."}}},
          {{"Phi3ForCausalLM"}, stacked(unchanged), R"({"rms_norm_eps": 1e-5})"},
          {{"SmolLM3ForCausalLM"},
           stacked(smollm3),
           R"({"tie_word_embeddings": true, "use_sliding_window": false, "rope_theta": 2e6})"},
          {{"GraniteForCausalLM"}, stacked(granite)},
          {.architectures = {"GraniteMoeForCausalLM"},
           .record = stacked(granite_moe),
           .renames = {{".mlp.gate", ".block_sparse_moe.router.layer"},
                       {".mlp.experts.gate_up_proj", ".block_sparse_moe.input_linear.weight"},
                       {".mlp.experts.down_proj", ".block_sparse_moe.output_linear.weight"}}}};
}

}  // namespace sluice::models
