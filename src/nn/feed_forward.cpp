#include "nn/feed_forward.h"

#include <algorithm>
#include <map>

#include "nn/linear.h"
#include "nn/norm.h"

namespace sluice::nn {
namespace {

op::Moe::Expert as_expert(Weights::Mlp mlp) { return {std::move(mlp.gate), std::move(mlp.up), std::move(mlp.down)}; }

// The fused op takes no biases.
Tensor biased_unit(const Mlp& mlp, const Normed& x) {
  const auto half = [&](std::string_view name) {
    return Projection{Linear{mlp.weights / name, mlp.inner, {.bias = true}}.output(x.width()), Role::activation};
  };
  const std::vector<Tensor> halves =
      project(label_of(mlp.weights / "gate_up_proj"), x, {half(mlp.layout.gate), half(mlp.layout.up)});
  return gate(label_of(mlp.weights / "gate"), mlp.activation, halves[0], halves[1]);
}

Tensor gated_unit(const Mlp& mlp, const Normed& x) {
  std::vector<Matrix> halves =
      mlp.weights.shards("gate_up_proj", {{mlp.layout.gate, mlp.inner}, {mlp.layout.up, mlp.inner}}, x.width());
  const Value inner = x.program->add_value(mlp.inner, Role::activation);
  x.program->ops.push_back(
      {label_of(mlp.weights / "gate_up_proj"),
       op::SwiGlu{x.operand(), std::move(halves[0]), std::move(halves[1]), inner, mlp.activation}});
  return {x.program, inner};
}

void add_biases(const Weights& stack, std::vector<op::Moe::Expert>& experts) {
  const int64_t count = std::ssize(experts), inner = experts.front().down.cols, width = experts.front().down.rows;
  const std::vector<float> pairs = read_bias(stack / "gate_up_proj_bias", {count, 2 * inner});
  const std::vector<float> down = read_bias(stack / "down_proj_bias", {count, width});
  for (int64_t e = 0; e < count; ++e) {
    for (int64_t i = e * inner; i < (e + 1) * inner; ++i) {
      experts[e].gate_bias.push_back(pairs[2 * i]);
      experts[e].up_bias.push_back(pairs[2 * i + 1]);
    }
    experts[e].down_bias.assign(down.begin() + e * width, down.begin() + (e + 1) * width);
  }
}

}  // namespace

Activation activation_of(const Config& config) {
  using enum Activation;
  const std::map<std::string, Activation> known{{"silu", silu},           {"swish", silu},
                                                {"gelu", gelu},           {"gelu_new", gelu_tanh},
                                                {"gelu_fast", gelu_tanh}, {"gelu_pytorch_tanh", gelu_tanh},
                                                {"relu", relu},           {"relu2", relu2}};
  if (!config.has("hidden_act")) return silu;
  std::vector<std::string> names(known.size());
  std::ranges::transform(known, names.begin(), [](const auto& entry) { return entry.first; });
  return known.at(config.choice("hidden_act", names));
}

Mlp Mlp::from(const Weights& weights, const Config& config, const Weights::MlpLayout& layout) {
  return {weights, config.size("intermediate_size"), activation_of(config), config.flag("mlp_bias", false), layout};
}

Branch Mlp::operator()(const Normed& x) const {
  const Linear up{
      weights / layout.up, inner, {.bias = bias, .transposed = layout.transposed, .activation = activation}};
  const Tensor hidden = layout.gate.empty() ? evaluate(up(x), Role::activation)
                        : bias              ? biased_unit(*this, x)
                                            : gated_unit(*this, x);
  return Linear{weights / layout.down, x.width(), {bias, layout.transposed}}({hidden});
}

Moe Moe::from(const Weights& weights, const Config& config, bool renormalise, Shared shared) {
  config.forbid("mlp_bias");
  const auto first_of = [&](std::initializer_list<const char*> keys) {
    return *std::find_if(keys.begin(), keys.end() - 1, [&](const char* key) { return config.has(key); });
  };
  Moe moe{.weights = weights,
          .experts = config.count(first_of({"n_routed_experts", "num_local_experts", "num_experts"})),
          .top_k = config.count(first_of({"num_experts_per_token", "num_experts_per_tok"})),
          .inner = config.size(first_of({"moe_intermediate_size", "intermediate_size"})),
          .activation = activation_of(config),
          .renormalise = config.flag(first_of({"moe_renormalize", "norm_topk_prob"}), renormalise),
          .shared = shared,
          .shared_inner = shared == Shared::gated ? config.size("shared_expert_intermediate_size") : 0};
  if (moe.top_k > moe.experts) config.refuse("num_experts_per_tok", "it must not exceed num_experts");
  return moe;
}

Moe Moe::grouped(const Weights& weights, const Config& config, bool sigmoid) {
  Moe moe = from(weights, config, sigmoid);
  for (const char* key : {"scoring_func", "moe_router_activation_func"})
    config.choice(key, {sigmoid ? "sigmoid" : "softmax"});
  const std::string method =
      config.choice("topk_method", sigmoid ? std::vector<std::string>{"noaux_tc"}
                                           : std::vector<std::string>{"greedy", "group_limited_greedy"});
  if (!sigmoid) config.forbid("norm_topk_prob");  // V2's code and transformers disagree on it
  moe.routing.sigmoid = moe.selection_bias = sigmoid;
  const char* groups_key = config.has("num_expert_group") ? "num_expert_group" : "n_group";
  const int groups = config.count(groups_key, 1), top_groups = config.count("topk_group", 1);
  if (method != "greedy" && top_groups != groups) {
    if (moe.experts % groups != 0 || moe.experts == groups)
      config.refuse(groups_key, "it must divide the experts into groups");
    if (top_groups > groups || moe.experts / groups * top_groups < moe.top_k) {
      config.refuse("topk_group", "that many groups must exist, and hold a token's experts");
    }
    moe.routing = {.sigmoid = sigmoid, .groups = groups, .top_groups = top_groups, .group_best = sigmoid ? 2 : 1};
  }
  moe.gains.assign(moe.experts, static_cast<float>(config.positive("routed_scaling_factor", 1)));
  const char* shared_key = config.has("num_shared_experts") ? "num_shared_experts" : "n_shared_experts";
  const int64_t shared_inner = int64_t{moe.inner} * config.number(shared_key, 0);
  if (shared_inner > Config::kMaxSize) config.refuse(shared_key, "the shared experts would be too wide");
  moe.shared_inner = static_cast<int>(shared_inner);
  moe.shared = shared_inner > 0 ? Shared::plain : Shared::none;
  return moe;
}

Branch Moe::operator()(const Normed& x, const std::optional<Tensor>& scores) const {
  const int width = x.width();
  op::Moe moe{.input = x.operand(),
              .top_k = top_k,
              .renormalise = renormalise,
              .routing = routing,
              .activation = activation,
              .gated = !layout.gate.empty()};
  if (scores) {
    moe.scores = scores->value;
  } else {
    moe.router = (weights / "gate").matrix({experts, width, MatrixUse::router});
  }
  // Synthetic biases are too small to make the routing uneven.
  if (selection_bias) moe.routing.bias = (weights / "gate.e_score_correction_bias").vector({{experts}, 0, 1e-3F});
  if (shared != Shared::none) {
    const Weights module = weights / (shared == Shared::gated ? "shared_expert" : "shared_experts");
    moe.shared = as_expert(module.mlp({width, shared_inner, moe.gated ? Weights::MlpLayout{} : layout}));
  }
  if (shared == Shared::gated) moe.shared_gate = (weights / "shared_expert_gate").matrix({1, width, MatrixUse::router});
  for (Weights::Mlp& mlp : (weights / "experts").experts(experts, {width, inner, layout})) {
    if (!gains.empty()) mlp.down.scale *= gains[moe.experts.size()];
    moe.experts.push_back(as_expert(std::move(mlp)));
  }
  if (bias) add_biases(weights / "experts", moe.experts);
  return {x.program, width, label_of(weights), std::move(moe)};
}

Tensor Moe::route(const Weights& router, const Normed& x) const {
  return evaluate(Linear{router, experts, {.bias = bias, .use = MatrixUse::router}}(x), Role::router_logits);
}

bool has_experts(const Config& config, int layer) {
  if (const std::vector<std::string> kinds = config.texts("mlp_layer_types"); !kinds.empty()) {
    if (layer >= std::ssize(kinds) || (kinds[layer] != "dense" && kinds[layer] != "sparse")) {
      config.refuse("mlp_layer_types", "it must list every layer as dense or sparse");
    }
    return kinds[layer] == "sparse";
  }
  if (config.count("moe_layer_freq", 1) != 1) config.refuse("moe_layer_freq", "Sluice supports only 1");
  return layer >= config.number("first_k_dense_replace", 0) &&
         (layer + 1) % config.count("decoder_sparse_step", 1) == 0 &&
         std::ranges::count(config.integers("mlp_only_layers"), layer) == 0;
}

}  // namespace sluice::nn
