#include <algorithm>
#include <numeric>

#include "base/format.h"
#include "ops/harness/scenario.h"

namespace sluice::test {
namespace {

enum class Routing : uint8_t {
  uniform,
  skewed,  // nine rows in ten hold the same token
  tied,    // every score is 0, so every row takes the first experts
};

struct Mixture {
  Storage storage = kBf16;
  int experts = 8;
  int top_k = 2;
  int hidden = 128;
  int width = 64;
  std::optional<Storage> shared;
  int shared_width = 64;
  bool shared_gate = true;
  bool renormalise = true;
  bool residual = true;
  Routing routing = Routing::uniform;
  int vocab = 97;
  bool fp8_inputs = false;
};

// Tokens whose last chosen expert leads the next by so much that no rounding can swap them.
std::vector<Token> clearly_routed(Builder b, const op::Moe& moe) {
  constexpr float kMargin = 0.025F;
  const Value scores = b.linear(moe.input, moe.router);
  std::vector<float> all = every_token_on_reference(b.program).values[scores.id];

  std::vector<Token> clear;
  for (Token token = 0; token < b.program.vocab_size(); ++token) {
    float* row = &all[static_cast<size_t>(token) * moe.router.rows];
    std::sort(row, row + moe.router.rows, std::greater{});
    if (moe.top_k == moe.router.rows || row[moe.top_k - 1] - row[moe.top_k] > kMargin) clear.push_back(token);
  }
  return clear;
}

Scenario mixture(const Mixture& m) {
  Builder b;
  const Value x = b.embed(m.vocab, m.hidden);
  op::Moe moe{.input = b.normed(x),
              .router = b.matrix(kBf16, m.experts, m.hidden),
              .top_k = m.top_k,
              .renormalise = m.renormalise};
  for (int i = 0; i < m.experts; ++i) moe.experts.push_back(b.expert(m.storage, m.hidden, m.width));
  if (m.shared) moe.shared = b.expert(*m.shared, m.hidden, m.shared_width);
  if (m.shared && m.shared_gate) moe.shared_gate = b.matrix(kBf16, 1, m.hidden);
  if (m.residual) moe.residual = x;
  for (op::Moe::Expert& expert : moe.experts) {
    for (Matrix* matrix : {&expert.gate, &expert.up, &expert.down}) {
      if (m.fp8_inputs) matrix->input_rounding = InputRounding::fp8_token;
    }
  }

  std::vector<Token> tokens = clearly_routed(b, moe);
  if (m.routing == Routing::skewed) tokens.resize(10 * tokens.size(), Token{tokens.front()});
  if (m.routing == Routing::tied) moe.router = b.matrix(kBf16, m.experts, m.hidden, 0);

  const Value y = b.add(moe);
  if (m.residual) b.linear(b.normed(y), b.matrix(kBf16, 64, m.hidden));
  Scenario scenario{b.program, Script(tokens), {.roundings = 12}};
  if (m.fp8_inputs) scenario.tolerance = {.roundings = 4, .coarsest = Role::fp8_prefill};
  scenario.script.sweep(all_row_counts());
  return scenario;
}

// Tokens whose result barely moves when their scores do, so that no rounding changes their choice of experts.
std::vector<Token> steadily_routed(const Builder& b, const op::Moe& moe, const op::Linear::Output& router) {
  const auto results = [&](int trial) {
    Builder copy = b;
    Random random(trial);
    op::Moe shaken = moe;
    shaken.scores = copy.linear(moe.input, router.shards.front());
    shaken.shared.reset();
    shaken.residual.reset();
    std::vector<float>& bias = std::get<op::Linear>(copy.program.ops.back().kind).outputs.front().bias = router.bias;
    bias.resize(moe.experts.size());
    for (float& shift : bias) shift += trial == 0 ? 0 : random.below(2) == 0 ? -0.015F : 0.015F;
    const Value y = copy.add(shaken);
    return every_token_on_reference(copy.program).values[y.id];
  };
  const std::vector<float> exact = results(0);
  std::vector<Token> steady(b.program.vocab_size());
  std::iota(steady.begin(), steady.end(), 0);
  const size_t width = exact.size() / steady.size();
  for (int trial = 1; trial <= 16; ++trial) {
    const std::vector<float> shaken = results(trial);
    std::erase_if(steady, [&](Token token) {
      double error = 0, size = 0;
      for (size_t i = token * width; i < (token + 1) * width; ++i) {
        error += std::pow(shaken[i] - exact[i], 2);
        size += std::pow(exact[i], 2);
      }
      return error > 1e-3 * size;
    });
  }
  return steady;
}

struct Variant {
  Storage storage = kBf16;
  int experts = 16;
  int top_k = 4;
  int hidden = 128;
  int width = 64;
  op::Moe::Routing routing;
  bool selection_bias = false;
  bool renormalise = true;
  bool shared = false;
  bool given_scores = false;
  bool biases = false;
  Activation activation = Activation::silu;
  bool gated = true;
};

Scenario variant(const Variant& v) {
  Builder b;
  const Value x = b.embed(41, v.hidden);
  op::Linear::Output router{.shards = {b.matrix(kBf16, v.experts, v.hidden)}};
  op::Moe moe{.input = b.normed(x),
              .top_k = v.top_k,
              .renormalise = v.renormalise,
              .residual = x,
              .routing = v.routing,
              .activation = v.activation,
              .gated = v.gated};
  if (v.selection_bias) moe.routing.bias = b.random.several(v.experts, -0.3F, 0.3F);
  const auto expert = [&](int width) {
    op::Moe::Expert made = b.expert(v.storage, v.hidden, width);
    made.down.scale *= b.random.between(1, 3);
    if (v.activation == Activation::clamped_swiglu) made.gate.scale *= 5, made.up.scale *= 7, made.down.scale /= 16;
    if (!v.gated) made.gate = {};
    if (!v.biases) return made;
    made.gate_bias = b.random.several(width, -2, 2);
    made.up_bias = b.random.several(width, -2, 2);
    made.down_bias = b.random.several(v.hidden, -2, 2);
    return made;
  };
  for (int i = 0; i < v.experts; ++i) moe.experts.push_back(expert(v.width));
  if (v.shared) moe.shared = expert(v.gated ? v.width : 2 * v.width);
  if (v.given_scores) router.bias = b.random.several(v.experts, -1, 1);

  const std::vector<Token> tokens = steadily_routed(b, moe, router);
  if (v.given_scores) {
    moe.scores = b.linear(moe.input, router.shards.front(), Role::router_logits);
    std::get<op::Linear>(b.program.ops.back().kind).outputs.front().bias = router.bias;
  } else {
    moe.router = router.shards.front();
  }
  b.linear(b.normed(b.add(moe)), b.matrix(kBf16, 64, v.hidden));
  Scenario scenario{b.program, Script(tokens), {.roundings = 16}};
  scenario.script.sweep(few_row_counts());
  return scenario;
}

}  // namespace

Cases routing_cases() {
  Cases cases;
  const auto add = [&](const std::string& name, const Variant& v) {
    cases.push_back({name, [=] { return variant(v); }});
  };
  const op::Moe::Routing sigmoid{.sigmoid = true};
  add("sigmoid", {.routing = sigmoid, .renormalise = false});
  add("kimi_256",
      {.experts = 256, .top_k = 8, .hidden = 64, .routing = sigmoid, .selection_bias = true, .shared = true});
  add("deepseek_v2", {.experts = 40, .routing = {.groups = 8, .top_groups = 3}, .renormalise = false, .shared = true});
  add("deepseek_v3", {.experts = 64,
                      .top_k = 8,
                      .hidden = 64,
                      .routing = {.sigmoid = true, .groups = 8, .top_groups = 4, .group_best = 2},
                      .selection_bias = true,
                      .shared = true});
  add("given_scores", {.given_scores = true});
  add("gelu_tanh", {.activation = Activation::gelu_tanh});
  for (const Storage& storage : {kBf16, kFp8Rows, kNvfp4}) {
    add(format("kimi_{}", storage.name),
        {.storage = storage, .routing = sigmoid, .selection_bias = true, .shared = true});
    add(format("nemotron_{}", storage.name), {.storage = storage,
                                              .routing = sigmoid,
                                              .selection_bias = true,
                                              .shared = true,
                                              .activation = Activation::relu2,
                                              .gated = false});
  }
  for (const Storage& storage : {kBf16, synthetic(WeightFormat::mxfp4)}) {
    add(format("gpt_oss_{}", storage.name), {.storage = storage,
                                             .experts = 8,
                                             .hidden = 192,
                                             .width = 192,
                                             .given_scores = true,
                                             .biases = true,
                                             .activation = Activation::clamped_swiglu});
  }
  return cases;
}

Cases moe_cases() {
  Cases cases;
  const auto add = [&](const std::string& name, const Mixture& m, bool gpu_only = false) {
    cases.push_back({name, [=] { return mixture(m); }, gpu_only});
  };
  for (const Storage& storage : kCommonStorages) {
    const Storage large = synthetic(storage.format);
    add(format("{}_alone", storage.name), {.storage = storage});
    add(format("{}_shared_alike", storage.name),
        {.storage = storage, .hidden = 256, .width = 128, .shared = storage, .shared_width = 128});
    add(format("{}_256_top8", storage.name), {.storage = large, .experts = 256, .top_k = 8, .shared = large});
    add(format("{}_2048x512", storage.name),
        {.storage = large,
         .experts = 32,
         .top_k = 8,
         .hidden = 2048,
         .width = 512,
         .shared = large,
         .shared_width = 512,
         .vocab = 41},
        true);
  }
  for (const Storage& storage : {kFp8Rows, kFp8Blocks}) {
    add(format("{}_fp8_inputs", storage.name),
        {.storage = storage, .hidden = 256, .width = 128, .shared = storage, .shared_width = 128, .fp8_inputs = true},
        true);
  }
  // At 1,100 rows these experts get groups of 144, of which some take the products of narrow_tokens.
  add("nvfp4_narrow_groups", {.storage = kNvfp4, .experts = 19, .top_k = 4, .hidden = 256, .width = 128}, true);
  add("fp8_narrow_groups",
      {.storage = kFp8Blocks, .experts = 19, .top_k = 4, .hidden = 256, .width = 128, .fp8_inputs = true}, true);
  add("shared_bf16_beside_nvfp4", {.storage = kNvfp4, .shared = kBf16, .shared_width = 192});
  add("shared_fp8_beside_nvfp4", {.storage = kNvfp4, .width = 128, .shared = kFp8});
  add("shared_without_gate", {.shared = kBf16, .shared_gate = false});
  add("not_renormalised", {.renormalise = false, .residual = false});
  add("all_chosen", {.top_k = 8, .residual = false});
  add("512_top10", {.storage = synthetic(WeightFormat::nvfp4), .experts = 512, .top_k = 10, .hidden = 64});
  add("skewed", {.experts = 32, .top_k = 8, .shared = kBf16, .routing = Routing::skewed});
  add("tied_8", {.routing = Routing::tied});
  add("tied_256", {.experts = 256, .top_k = 8, .hidden = 64, .routing = Routing::tied});
  return cases;
}

}  // namespace sluice::test
