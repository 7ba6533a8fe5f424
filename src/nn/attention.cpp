#include "nn/attention.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "nn/linear.h"

namespace sluice::nn {
namespace {

bool is_attention(const Op& op) { return std::holds_alternative<op::Attention>(op.kind); }

op::Attention::Shape shape_of(const Config& config, const Attention::Variant& variant) {
  const int heads = config.count("num_attention_heads");
  const int kv_heads = variant.kv_heads.value_or(config.count("num_key_value_heads", heads));
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", "it must divide num_attention_heads");
  const int head_dim = variant.head_dim.value_or(config.count("head_dim", config.size("hidden_size") / heads));
  if (head_dim == 0 || head_dim > Config::kMaxCount)
    config.refuse("num_attention_heads", "it does not suit hidden_size");
  return {.heads = heads, .kv_heads = kv_heads, .head_dim = head_dim, .gated = variant.gated};
}

}  // namespace

Attention::Attention(Weights module, const Config& config, Variant family)
    : weights(std::move(module)),
      variant(std::move(family)),
      bias(config.flag("attention_bias", false)),
      op{.shape = shape_of(config, variant), .interleaved = variant.interleaved} {
  for (const char* key : {"dual_chunk_attention_config", "clip_qkv"}) config.forbid(key);
  op.score_scale = 1 / std::sqrt(static_cast<float>(op.shape.head_dim));
  if (variant.slides) op.window = config.size("sliding_window");
  if (!variant.rotates) return;
  Rope rope = Rope::from(config, op.shape.head_dim, variant.rope);
  op.frequencies = std::move(rope.frequencies);
  op.axes = std::move(rope.axes);
  op.rotary_gain = std::sqrt(rope.gain);
  if (const auto [slope, period] = query_growth(config); period > 0) op.query_growth = {slope, period};
}

Tensor Attention::project_input(const Normed& x) const {
  const int kv_width = op.shape.kv_heads * op.shape.head_dim;
  std::vector<Weights::Shard> shards{{"q_proj", (op.shape.gated ? 2 : 1) * op.shape.heads * op.shape.head_dim}};
  if (op.stores) shards.push_back({"k_proj", kv_width});
  if (op.stores && !variant.keys_are_values) shards.push_back({"v_proj", kv_width});
  op::Linear::Output qkv = merged(weights, variant.fused, shards, x.width(), {bias, variant.transposed});
  if (op.stores && variant.keys_are_values) {
    qkv.shards.push_back(Matrix(qkv.shards.back()));
    if (bias) std::ranges::copy(std::vector(qkv.bias.end() - kv_width, qkv.bias.end()), std::back_inserter(qkv.bias));
  }
  return project(label_of(weights / "qkv_proj"), x, {{std::move(qkv), Role::attention_activation}}).front();
}

Tensor Attention::normalise_across_heads(Tensor qkv) const {
  const int dim = op.shape.head_dim;
  op::Norm norm{.source = qkv.value, .centred = variant.norm.centred, .eps = variant.norm.eps};
  const auto add = [&](const Weights& module, const TensorShape& shape) {
    std::ranges::copy(Norm{module, variant.norm}.scale(shape), std::back_inserter(norm.scale));
    norm.groups.insert(norm.groups.end(), shape.size() == 1 ? 1 : shape.front(), static_cast<int>(shape.back()));
  };
  for (const auto& [side, heads] : {std::pair<std::string, int>{"q", op.shape.heads}, {"k", op.shape.kv_heads}}) {
    if (variant.qk_norm == QkNorm::whole) add(weights / (side + "_norm"), {int64_t{heads} * dim});
    if (variant.qk_norm == QkNorm::each_head) add(weights / (side + "_norm"), {heads, dim});
    for (int head = 0; variant.qk_norm == QkNorm::each_module && head < heads; ++head) {
      add(weights / (side + "_layernorm.norms") / head, {dim});
    }
  }
  return evaluate({qkv.program, qkv.width(), label_of(weights / "qk_norm"), norm}, Role::attention_activation);
}

Branch Attention::operator()(const Normed& x) const {
  Program& program = *x.program;
  op::Attention attention = op;
  const int dim = op.shape.head_dim;
  const Tensor qkv = project_input(x);
  attention.qkv = (variant.qk_norm > QkNorm::shared ? normalise_across_heads(qkv) : qkv).value;
  if (variant.qk_norm == QkNorm::shared) {
    attention.q_norm = Norm{weights / "q_norm", variant.norm}.over(dim);
    if (op.stores) attention.k_norm = Norm{weights / "k_norm", variant.norm}.over(dim);
  }
  if (variant.normalises_values && op.stores) attention.v_norm = {std::vector<float>(dim, 1), variant.norm.eps};
  if (variant.sinks) attention.sinks = (weights / "sinks").vector({{op.shape.heads}, 0, 1});

  // The gain is put on the whole score, and taken off again from the dimensions that do not rotate.
  if (const int turning = 2 * static_cast<int>(op.frequencies.size()); turning == dim || attention.q_norm) {
    const float gain = op.rotary_gain * op.rotary_gain;
    for (int j = turning; j < dim; ++j) attention.q_norm->scale[j] /= gain;
    attention.score_scale *= gain;
    attention.rotary_gain = 1;
  }

  // Nothing reads an encoder's keys after their layer.
  if (const auto first = std::ranges::find_if(program.ops, is_attention); !op.causal && first != program.ops.end()) {
    attention.cache_of = first - program.ops.begin();
  }
  const Weights::CacheScales own = weights.cache_scales();
  const auto* lender = attention.cache_of ? &std::get<op::Attention>(program.ops[*attention.cache_of].kind) : nullptr;
  attention.key_cache_scale = lender != nullptr ? lender->key_cache_scale : own.key;
  attention.value_cache_scale = lender != nullptr ? lender->value_cache_scale : own.value;
  (weights / "rotary_emb.inv_freq").skip();  // older checkpoints store what the config determines

  const Value mixed = attention.output = program.add_value(op.shape.heads * dim, Role::linear_input);
  program.ops.push_back({label_of(weights), std::move(attention)});
  return Linear{
      weights / variant.output, x.width(), {bias && variant.output_bias, variant.transposed}}({{&program, mixed}});
}

bool slides(const Config& config, int layer, bool usually) {
  const bool has_window = config.has("sliding_window") && config.flag("use_sliding_window", true);
  const std::vector<std::string> kinds = config.texts("layer_types");
  if (kinds.empty()) return has_window && usually;
  if (layer >= std::ssize(kinds)) config.refuse("layer_types", "it must list every layer");
  if (kinds[layer] != "full_attention" && (kinds[layer] != "sliding_attention" || !has_window)) {
    config.refuse("layer_types", "each layer must be full_attention, or sliding_attention with a sliding_window");
  }
  return kinds[layer] == "sliding_attention";
}

int last_attention(const Program& program) {
  return static_cast<int>(program.ops.rend() - std::find_if(program.ops.rbegin(), program.ops.rend(), is_attention)) -
         1;
}

}  // namespace sluice::nn
