#include "nn/attention.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "nn/rope.h"

namespace sluice::nn {

Attention::Options Attention::Options::from(const Config& config, const Variant& variant) {
  for (const char* key : {"attention_bias", "dual_chunk_attention_config"}) config.forbid(key);
  // Phi-3 also calls LongRoPE "yarn".
  if (!config.is_empty("rope_scaling") && config.child("rope_scaling").text("type", "") == "yarn") {
    config.child("rope_scaling").forbid("long_factor");
  }
  const int heads = config.count("num_attention_heads");
  const int kv_heads = config.count("num_key_value_heads", heads);
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", "it must divide num_attention_heads");
  const int head_dim = config.count("head_dim", config.size("hidden_size") / heads);
  Options options{.shape = {.heads = heads, .kv_heads = kv_heads, .head_dim = head_dim, .gated = variant.gated},
                  .frequencies = rope_frequencies(config, head_dim, variant.rotary_share),
                  .rope_gain = nn::rope_gain(config),
                  .score_scale = 1 / std::sqrt(static_cast<float>(head_dim)),
                  .qk_norm = variant.qk_norm};
  if (options.rope_gain != 1 && !options.qk_norm && 2 * std::ssize(options.frequencies) < head_dim) {
    config.refuse("model_type", "with YaRN this family must rotate whole heads");
  }
  return options;
}

Attention::Options Attention::Options::unrotated() const {
  Options options = *this;
  std::ranges::fill(options.frequencies, 0);
  options.rope_gain = 1;
  return options;
}

Branch Attention::operator()(const Normed& x) const {
  Program& program = *x.program;
  const op::Attention::Shape& shape = options.shape;
  const int width = shape.heads * shape.head_dim;
  const int kv_width = shape.kv_heads * shape.head_dim;

  const std::vector<Weights::Shard> shards{
      {"q_proj", shape.gated ? 2 * width : width}, {"k_proj", kv_width}, {"v_proj", kv_width}};
  const auto qkv = merged_output(program, weights.shards("qkv_proj", shards, x.width()), Role::attention_activation);
  program.ops.push_back({label_of(weights / "qkv_proj"), op::Linear{.input = x.operand(), .outputs = {qkv}}});

  const auto head_norm = [&](std::string_view name) -> std::optional<op::RmsNorm> {
    if (!options.qk_norm) return std::nullopt;
    return RmsNorm{weights / name, *options.qk_norm}.over(shape.head_dim);
  };
  // The gain is put on the whole score, and taken off again from the dimensions that do not rotate.
  std::optional<op::RmsNorm> q_norm = head_norm("q_norm");
  for (size_t j = 2 * options.frequencies.size(); q_norm && j < q_norm->scale.size(); ++j) {
    q_norm->scale[j] /= options.rope_gain;
  }
  const Weights::CacheScales cache_scales = weights.cache_scales();
  const Value mixed = program.add_value(width, Role::linear_input);
  program.ops.push_back({label_of(weights), op::Attention{.qkv = qkv.value,
                                                          .shape = shape,
                                                          .q_norm = q_norm,
                                                          .k_norm = head_norm("k_norm"),
                                                          .frequencies = options.frequencies,
                                                          .score_scale = options.rope_gain * options.score_scale,
                                                          .key_cache_scale = cache_scales.key,
                                                          .value_cache_scale = cache_scales.value,
                                                          .output = mixed}});
  (weights / "rotary_emb.inv_freq").skip();  // older checkpoints store what the config determines

  const Weights out = weights / "o_proj";
  return project_back(out, mixed, out.matrix({x.width(), width}));
}

std::optional<int> sliding_window(const Config& config) {
  if (!config.has("sliding_window") || !config.flag("use_sliding_window", true)) return std::nullopt;
  return config.size("sliding_window");
}

int served_positions(const Config& config) {
  int positions = rope_positions(config);
  const auto limit = [&](int most, std::string_view key) {
    if (most >= positions) return;
    log::info("Sluice does not implement {}, so it serves the {} positions in which that has no effect", key, most);
    positions = most;
  };
  if (const std::optional<int> window = sliding_window(config)) limit(*window, "sliding_window");
  constexpr std::string_view kQueryGrowth = "llama_4_scaling_beta";
  for (const char* child : {"rope_scaling", "rope_parameters"}) {
    if (config.is_empty(child) || !config.child(child).has(kQueryGrowth)) continue;
    limit(config.child(child).size("original_max_position_embeddings"), kQueryGrowth);
  }
  return positions;
}

}  // namespace sluice::nn
