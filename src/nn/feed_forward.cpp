#include "nn/feed_forward.h"

namespace sluice::nn {
namespace {

void check_activation(const Config& config) {
  config.choice("hidden_act", {"silu", "swish"});
  config.forbid("mlp_bias");
}

op::Moe::Expert as_expert(Weights::Mlp mlp) { return {std::move(mlp.gate), std::move(mlp.up), std::move(mlp.down)}; }

}  // namespace

GatedMlp::Options GatedMlp::Options::from(const Config& config) {
  check_activation(config);
  return {.inner = config.size("intermediate_size")};
}

Branch GatedMlp::operator()(const Normed& x) const {
  Weights::Mlp mlp = weights.mlp({.width = x.width(), .inner = options.inner});
  const Value inner = x.program->add_value(options.inner, Role::activation);
  x.program->ops.push_back(
      {label_of(weights / "gate_up_proj"), op::SwiGlu{x.operand(), std::move(mlp.gate), std::move(mlp.up), inner}});
  return project_back(weights / "down_proj", inner, std::move(mlp.down));
}

Moe::Options Moe::Options::from(const Config& config, const Variant& variant) {
  check_activation(config);
  config.forbid("mlp_only_layers");
  if (config.count("decoder_sparse_step", 1) != 1)
    config.refuse("decoder_sparse_step", "every layer must have experts");
  const auto either = [&](const char* key, const char* other) { return config.has(key) ? key : other; };
  const Options options{.experts = config.count(either("num_local_experts", "num_experts")),
                        .top_k = config.count("num_experts_per_tok"),
                        .renormalise = config.flag("norm_topk_prob", variant.renormalise),
                        .inner = config.size(either("moe_intermediate_size", "intermediate_size")),
                        .shared_inner = variant.shared ? config.size("shared_expert_intermediate_size") : 0};
  if (options.top_k > options.experts) config.refuse("num_experts_per_tok", "it must not exceed num_experts");
  return options;
}

Branch Moe::operator()(const Normed& x) const {
  const int width = x.width();
  op::Moe moe{.input = x.operand(),
              .router = (weights / "gate").matrix({options.experts, width, MatrixUse::router}),
              .top_k = options.top_k,
              .renormalise = options.renormalise};
  if (options.shared_inner > 0) {
    moe.shared = as_expert((weights / "shared_expert").mlp({width, options.shared_inner}));
    moe.shared_gate = (weights / "shared_expert_gate").matrix({1, width, MatrixUse::router});
  }
  for (Weights::Mlp& mlp : (weights / "experts").experts(options.experts, {width, options.inner})) {
    moe.experts.push_back(as_expert(std::move(mlp)));
  }
  return {label_of(weights), std::move(moe)};
}

Sublayer feed_forward(const Weights& weights, const Config& config, const std::optional<Moe::Variant>& experts) {
  if (experts) return Moe{weights, Moe::Options::from(config, *experts)};
  return GatedMlp{weights, GatedMlp::Options::from(config)};
}

}  // namespace sluice::nn
