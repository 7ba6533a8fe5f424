#include "runtime/support.h"

#include <algorithm>

#include "base/overloaded.h"
#include "runtime/traffic.h"

namespace sluice {
namespace {

using Uses = std::vector<std::pair<std::string_view, bool>>;

Uses uses_of(const op::Linear& linear) {
  Uses uses;
  for (const op::Linear::Output& output : linear.outputs) {
    uses.emplace_back("biases of projections", !output.bias.empty());
    uses.emplace_back("activations of projections", output.activation != Activation::none);
  }
  return uses;
}

Uses uses_of(const op::Attention& op, bool drafts) {
  return {{"attention without rotation", op.frequencies.empty()},
          {"sliding windows", !drafts && op.window > 0},
          {"bidirectional attention", !drafts && !op.causal},
          {"window pages", op.window_pages},
          {"interleaved rotation", op.interleaved},
          {"rotary gain", op.rotary_gain != 1},
          {"multimodal rotation", !op.axes.empty()},
          {"query growth", op.query_growth.has_value()},
          {"value norms", op.v_norm.has_value()},
          {"soft-capped scores", op.soft_cap > 0},
          {"attention sinks", !op.sinks.empty()},
          {"shared caches", op.cache_of.has_value()}};
}

Uses uses_of(const op::Moe& moe) {
  return {{"given expert scores", moe.scores.has_value()},
          {"sigmoid routing", moe.routing.sigmoid},
          {"selection biases", !moe.routing.bias.empty()},
          {"expert groups", moe.routing.groups > 1},
          {"expert activations", moe.activation != Activation::silu},
          {"expert parallelism", moe.absent_experts > 0},
          {"ungated experts", !moe.gated},
          {"expert biases", !moe.experts.front().down_bias.empty()}};
}

Uses uses_of(const Op& op, bool drafts, bool first) {
  using Rule = op::GatedDelta::Rule;
  return std::visit(
      Overloaded{[&](const op::Embed&) {
                   return Uses{{"further embeddings", !drafts && !first}};
                 },
                 [](const op::Linear& linear) { return uses_of(linear); },
                 [](const op::SwiGlu& glu) {
                   return Uses{{"gate activations", glu.activation != Activation::silu}};
                 },
                 [&](const op::Attention& attention) { return uses_of(attention, drafts); },
                 [](const op::GatedDelta& delta) {
                   return Uses{{"KDA", delta.rule == Rule::kda}, {"Mamba-2", delta.rule == Rule::mamba2}};
                 },
                 [](const op::Moe& moe) { return uses_of(moe); },
                 [](const op::Head& head) {
                   return Uses{{"soft-capped logits", head.soft_cap > 0}, {"split heads", head.split.has_value()}};
                 },
                 [](const op::Collective&) {
                   return Uses{{"collectives", true}};
                 },
                 [](const op::Norm&) {
                   return Uses{{"general norms", true}};
                 },
                 [](const op::LatentAttention&) {
                   return Uses{{"latent attention", true}};
                 },
                 [](const op::Pool&) {
                   return Uses{{"pooling", true}};
                 },
                 [](const auto&) { return Uses{}; }},
      op.kind);
}

}  // namespace

void refuse_lacking(const Program& program, std::string_view backend, const std::vector<std::string_view>& lacking) {
  const auto check = [&](const Uses& uses, std::string_view user) {
    for (const auto& [name, used] : uses) {
      if (used && std::ranges::count(lacking, name) > 0) {
        throw Unsupported(format("the {} back end lacks {}, which {} needs", backend, name, user));
      }
    }
  };
  check({{"features", program.feature_width > 0}}, "the model");
  const std::vector<const Op*> ops = all_ops(program);
  for (size_t i = 0; i < ops.size(); ++i) check(uses_of(*ops[i], i >= program.ops.size(), i == 0), ops[i]->label);
}

}  // namespace sluice
