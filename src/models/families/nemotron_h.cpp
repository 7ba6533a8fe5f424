// Nemotron-H: each layer is one block, which is Mamba-2, attention without positions, an MLP or experts.
#include <map>

#include "models/stack.h"
#include "nn/recurrent.h"

namespace sluice::models {
namespace {

constexpr Weights::MlpLayout kUngated{.gate = ""};

// A letter for each layer, as releases spell them.
std::string pattern_of(const Config& c) {
  const std::map<std::string, char> letters{{"mamba", 'M'},     {"linear_attention", 'M'},
                                            {"attention", '*'}, {"full_attention", '*'},
                                            {"mlp", '-'},       {"moe", 'E'}};
  const char* key = c.has("layers_block_type") ? "layers_block_type" : "hybrid_override_pattern";
  std::string pattern = c.has("layers_block_type") ? "" : c.text(key);
  for (const std::string& kind : c.texts("layers_block_type"))
    pattern += letters.contains(kind) ? letters.at(kind) : '?';
  if (pattern.empty() || pattern.size() > Config::kMaxCount || pattern.find_first_not_of("M*-E") != std::string::npos) {
    c.refuse(key, "each layer must be Mamba-2, attention, an MLP or experts");
  }
  return pattern;
}

nn::Tensor add_experts(const Weights& w, const Config& c, const nn::Normed& input) {
  nn::Moe moe = nn::Moe::grouped(w, c, /*sigmoid=*/true);
  moe.layout = kUngated;
  moe.shared = nn::Moe::Shared::plain;
  moe.shared_inner = c.size("moe_shared_expert_intermediate_size");
  const nn::Tensor& x = input;
  if (!c.has("moe_latent_size")) return x + moe(input);

  // The routed experts work in a narrower space.
  moe.shared = nn::Moe::Shared::none;
  const nn::Tensor scores = moe.route(w / "gate", input);
  const nn::Tensor latent =
      evaluate(nn::Linear{w / "fc1_latent_proj", c.size("moe_latent_size")}(input), Role::linear_input);
  const nn::Tensor mixed = evaluate(moe({latent}, scores), Role::linear_input);
  const nn::Tensor sum = x + nn::Mlp{w / "shared_experts", moe.shared_inner, moe.activation, false, kUngated}(input);
  return sum + nn::Linear{w / "fc2_latent_proj", x.width()}({mixed});
}

Trunk record(const Source& source) {
  const Config& c = source.text;
  for (const char* key : {"sliding_window", "attention_bias"}) c.forbid(key);
  (source.root / "mtp").skip();
  const Weights w = source.body({"backbone", "model"}, "embeddings");
  const auto norm = nn::Norm::Options::rms(c);
  nn::Tensor x = evaluate(nn::Embedding{w / "embeddings", c.size("vocab_size"), c.size("hidden_size")}(source.program),
                          Role::residual);
  int index = 0;
  for (const char kind : pattern_of(c)) {
    const Weights layer = w / "layers" / index++, mixer = layer / "mixer";
    const nn::Normed input = nn::Norm{layer / "norm", norm}(x);
    if (kind == 'M') x = x + nn::Mamba2{mixer, c}(input);
    if (kind == '*') x = x + nn::Attention(mixer, c, {.rotates = false})(input);
    if (kind == '-') x = x + nn::Mlp::from(mixer, c, kUngated)(input);
    if (kind == 'E') x = add_experts(mixer, c, input);
  }
  return {nn::Norm{w / "norm_f", norm}(x), nn::LmHead{source.root / "lm_head", source.tied()}};
}

}  // namespace

Families nemotron_h() {
  return {
      {{"NemotronHForCausalLM"},
       record,
       R"({"layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2", "head_dim": 128, "max_position_embeddings": 4096})",
       {{"rms_norm_eps", "layer_norm_epsilon"}, {"hidden_act", "mlp_hidden_act"}}}};
}

}  // namespace sluice::models
