// General norms, epilogues of projections, and what a step brings to or takes from its rows.
#include <numeric>

#include "base/format.h"
#include "ops/harness/scenario.h"

namespace sluice::test {
namespace {

constexpr int kVocab = 97;

struct NamedActivation {
  const char* name;
  Activation activation;
};

constexpr std::array<NamedActivation, 6> kActivations{{{"silu", Activation::silu},
                                                       {"gelu", Activation::gelu},
                                                       {"gelu_tanh", Activation::gelu_tanh},
                                                       {"relu", Activation::relu},
                                                       {"relu2", Activation::relu2},
                                                       {"tanh", Activation::tanh}}};

Scenario swept(const Builder& b, double roundings = 8) {
  Scenario scenario{b.program, Script(b.program), {.roundings = roundings}};
  scenario.script.sweep(few_row_counts());
  return scenario;
}

op::Norm norm_of(Builder& b, Value source, std::vector<int> groups, bool centred) {
  const int width = std::reduce(groups.begin(), groups.end());
  return {.source = source,
          .groups = std::move(groups),
          .centred = centred,
          .eps = 0.01F,
          .scale = b.random.several(width, 0.5F, 1.5F),
          .bias = b.random.several(centred ? width : 0, -1, 1)};
}

Value layer_norm(Builder& b, Value x, Role role = Role::linear_input) {
  return b.add(norm_of(b, x, {b.program.info(x).width}, true), role);
}

op::Linear::Output& last_output(Builder& b) { return std::get<op::Linear>(b.program.ops.back().kind).outputs.back(); }

// Gives the last projection a bias.
Value biased(Builder& b, Value output, Activation activation = Activation::none) {
  last_output(b).bias = b.random.several(b.program.info(output).width, -1, 1);
  last_output(b).activation = activation;
  return output;
}

Scenario centred(int width) {
  Builder b;
  const Value x = b.embed(b.bf16_matrix(kVocab, width, [&](int, int) { return 3 + b.random.normal(); }));
  b.linear({layer_norm(b, x)}, b.matrix(kBf16, 64, width));
  return swept(b);
}

// As in Gemma: the sum is read through fused norms, here by two ops with different ones.
Scenario norm_of_a_branch(float residual_gain) {
  Builder b;
  const Value x = b.embed(kVocab, 256);
  op::Norm norm = norm_of(b, b.linear(b.normed(x), b.matrix(kBf16, 256, 256, 5)), {256}, false);
  norm.residual = x;
  norm.residual_gain = residual_gain;
  const Value sum = b.add(norm, Role::residual);
  b.add_mlp(sum, kBf16, 128);
  b.linear(b.normed(sum), b.matrix(kBf16, 64, 256));
  return swept(b, 12);
}

Scenario grouped(const std::vector<int>& groups, bool centred) {
  Builder b;
  const Value qkv = b.linear({b.embed(b.two_hot_table())}, b.exact_projection(512), Role::attention_activation);
  b.add(norm_of(b, qkv, groups, centred), Role::attention_activation);
  return swept(b);
}

Scenario gated(Activation activation, const std::vector<int>& groups) {
  Builder b;
  const std::vector<Value> parts =
      b.linears({b.embed(b.two_hot_table())}, {{{b.exact_projection(256)}}, {{b.exact_projection(768)}}});
  op::Norm norm = norm_of(b, parts[0], groups, false);
  norm.activation = activation;
  norm.factor = parts[1];
  norm.first_factor = 256;
  b.linear({b.add(norm, Role::linear_input)}, b.matrix(kBf16, 64, 256));
  return swept(b);
}

// Shards of two formats under one bias, beside an output without one; then a bias under a residual.
Scenario biases(const Storage& storage) {
  Builder b;
  const Value x = b.embed(kVocab, 256);
  const std::vector<Value> parts = b.linears(
      b.normed(x),
      {{{b.matrix(storage, 128, 256)}}, {{b.matrix(storage, 256, 256), b.matrix(kBf16, 128, 256)}, Role::activation}});
  biased(b, parts[1]);
  const Value sum = biased(b, b.add_linear(x, {parts[1]}, b.matrix(storage, 256, 384)));
  b.linear(b.normed(sum), b.matrix(kBf16, 64, 256));
  return swept(b);
}

Scenario plain_mlp(Activation activation, int width = 128, int inner = 256) {
  Builder b;
  const Value x = b.embed(kVocab, width);
  const Value y = biased(b, b.linear({x}, b.matrix(kBf16, inner, width, 2), Role::activation), activation);
  biased(b, b.add_linear(x, {y}, b.matrix(kBf16, width, inner)));
  return swept(b, 12);
}

Scenario gated_mlp(Activation activation, const Storage& storage) {
  Builder b;
  const Value x = b.embed(kVocab, 256);
  b.swiglu(b.normed(x), b.matrix(storage, 128, 256, 2), b.matrix(storage, 128, 256));
  std::get<op::SwiGlu>(b.program.ops.back().kind).activation = activation;
  return swept(b, 12);
}

Scenario in_mixed_steps(const Builder& b, const Tolerance& tolerance = {.roundings = 8}) {
  Scenario scenario{b.program, Script(b.program), tolerance};
  scenario.script.step({{1, 40}, {2, 2}});
  scenario.script.step({{1}, {2}, {0, 67}});
  scenario.script.decode(3);
  scenario.script.step({{0}, {2, 130}});
  return scenario;
}

Value further(Builder& b, op::Embed::By by, int rows, std::optional<Value> residual) {
  const Value sum = b.embed(rows, 128);
  auto& embed = std::get<op::Embed>(b.program.ops.back().kind);
  embed.by = by;
  embed.residual = residual;
  return sum;
}

Scenario embeddings() {
  using enum op::Embed::By;
  Builder b;
  const Value x = further(b, type, 2, further(b, position, 256, b.embed(kVocab, 128)));
  b.add_linear(x, {further(b, token, kVocab, std::nullopt)}, b.matrix(kBf16, 128, 128));
  return in_mixed_steps(b);
}

// As a language model takes an image, with one later addition.
Scenario features_among_tokens() {
  Builder b;
  b.program.feature_width = 256;
  const Value x = b.add_mlp(b.embed(kVocab, 128), kBf16, 128);
  b.linear(b.normed(b.add(op::Features{.first = 128, .residual = x}, 128)), b.matrix(kBf16, 64, 128));
  return in_mixed_steps(b, {.roundings = 12});
}

Scenario pooled(bool of_features) {
  Builder b;
  b.program.feature_width = of_features ? 192 : 0;
  const Value x = of_features ? b.add(op::Features{.first = 64}, 128) : b.embed(kVocab, 128);
  b.program.ops.push_back({"pool", op::Pool{{b.linear({x}, b.matrix(kBf16, 64, 128)), x}}});
  return in_mixed_steps(b);
}

// BERT: norms after each sum, and two layers of bidirectional attention in one cache.
Scenario encoder(int head_dim) {
  const op::Attention::Shape shape{4, 4, head_dim};
  const int width = 4 * head_dim;
  Builder b;
  Value x = layer_norm(b, b.embed(kVocab, width), Role::residual);
  std::optional<int> cache;
  for (int layer = 0; layer < 2; ++layer) {
    const Value qkv = biased(b, b.linear({x}, b.matrix(kBf16, 3 * width, width, 0.6F), Role::attention_activation));
    op::Attention attention = b.attention(qkv, shape);
    attention.score_scale /= 2;
    attention.frequencies.clear();
    attention.causal = false;
    attention.cache_of = cache;
    cache = cache.value_or(b.program.ops.size());
    x = layer_norm(b, b.add_linear(x, {b.add(attention)}, b.matrix(kBf16, width, width)), Role::residual);
  }
  b.program.ops.push_back({"pool", op::Pool{{x}}});
  for (ValueInfo& value : b.program.values) value.kept = false;
  Scenario scenario{b.program, Script(b.program), {.roundings = 24, .coarsest = Role::kv_cache}};
  scenario.script.step({{0, 70}, {1, 1}, {2, 5}, {3, 128}});
  scenario.script.sweep({1, 2, 9, 300});
  return scenario;
}

// An adaptive norm, a gate under a residual, and a last norm that reads the sum.
Scenario modulated(int width) {
  Builder b;
  b.program.condition_types = 3;
  b.program.condition_width = 3 * width + 4;
  const Value x = b.embed(kVocab, width);
  op::Norm norm = norm_of(b, x, {width}, false);
  norm.modulation = {width + 4, 4};
  const Value y = b.linear({b.add(norm, Role::linear_input)}, b.matrix(kBf16, width, width));
  const Value sum = b.add(op::Norm{.source = y, .residual = x, .modulation = {{2 * width + 4}}}, Role::residual);
  b.linear(b.normed(sum), b.matrix(kBf16, 64, width));
  return swept(b, 12);
}

// A diffusion transformer's start: features through narrow matrices, then tokens that features do not replace.
Scenario tokens_after_features() {
  Builder b;
  b.program.feature_width = 128;
  const Value video = b.add(op::Features{}, 96), audio = b.add(op::Features{.first = 96}, 32);
  const Value x = b.add_linear(b.embed(kVocab, 128), {video}, b.matrix(kBf16, 128, 96));
  b.add_linear(x, {audio}, b.matrix(kBf16, 128, 32));
  return in_mixed_steps(b);
}

// Its attention, in which three quarters of a head turn by fractions.
Scenario coordinates() {
  const op::Attention::Shape shape{3, 3, 128};
  Builder b;
  b.program.condition_types = 1;
  b.program.condition_width = 4;
  const Value qkv =
      b.linear({b.embed(b.two_hot_table())}, b.exact_projection(qkv_width(shape)), Role::attention_activation);
  op::Attention attention = b.attention(qkv, shape);
  attention.q_norm = b.norm(shape.head_dim);
  attention.k_norm = b.norm(shape.head_dim);
  attention.causal = false;
  attention.frequencies.clear();
  for (int j = 0; j < 48; ++j) {
    attention.frequencies.push_back(std::pow(1e4F, static_cast<float>(j % 16) / -16));
    attention.axes.push_back(j / 16);
  }
  b.add(attention);
  Scenario scenario{b.program, Script(b.program), {.roundings = 24, .coarsest = Role::kv_cache}};
  scenario.script.sweep({5, 300, 70, 700});
  return scenario;
}

Scenario logits(float soft_cap) {
  Builder b;
  const Value x = b.embed(1003, 128);
  b.head(soft_cap > 0 ? b.normed(x) : op::Operand{layer_norm(b, x)}, b.matrix(kBf16, 1003, 128, soft_cap > 0 ? 3 : 1));
  std::get<op::Head>(b.program.ops.back().kind).soft_cap = soft_cap;
  Scenario scenario{b.program, Script(b.program), {.roundings = 24}};
  for (const int rows : {1, 5, 40}) {
    Step& step = scenario.script.step({{0, rows}});
    for (int row = 0; row < rows; ++row) step.readouts.push_back({.row = row, .token = 7 * row, .top_logprobs = 3});
  }
  return scenario;
}

}  // namespace

Cases row_cases() {
  Cases cases{
      {"norm_of_a_branch", [] { return norm_of_a_branch(1); }},
      {"norm_with_residual_gain", [] { return norm_of_a_branch(0.3F); }},
      {"norm_of_q_and_k",
       [] {
         return grouped({256, 128}, false);
       }},
      {"norm_of_each_head", [] { return grouped(std::vector(6, 64), true); }},
      {"norm_after_a_gate",
       [] {
         return gated(Activation::silu, {128, 128});
       }},
      {"gate_alone", [] { return gated(Activation::gelu_tanh, {}); }},
      {"mlp_of_a_tower", [] { return plain_mlp(Activation::gelu_tanh, 144, 4304); }},
      {"embeddings", embeddings},
      {"features_among_tokens", features_among_tokens},
      {"tokens_after_features", tokens_after_features},
      {"attention_by_coordinates", coordinates},
      {"modulated_128", [] { return modulated(128); }},
      {"modulated_640", [] { return modulated(640); }},
      {"pooled_tokens", [] { return pooled(false); }},
      {"pooled_features", [] { return pooled(true); }},
      {"head_without_norm", [] { return logits(0); }},
      {"head_soft_cap", [] { return logits(4); }},
  };
  for (const int width : {64, 384, 1152, 4608}) {
    cases.push_back({format("layer_norm_{}", width), [=] { return centred(width); }});
  }
  for (const int dim : {32, 64, 72}) cases.push_back({format("encoder_d{}", dim), [=] { return encoder(dim); }});
  for (const Storage& storage : kCommonStorages) {
    cases.push_back({format("biases_{}", storage.name), [=] { return biases(storage); }});
    cases.push_back({format("geglu_{}", storage.name), [=] { return gated_mlp(Activation::gelu_tanh, storage); }});
  }
  cases.push_back({"gate_gelu", [] { return gated_mlp(Activation::gelu, kBf16); }});
  cases.push_back({"gate_relu", [] { return gated_mlp(Activation::relu, kBf16); }});
  for (const NamedActivation& each : kActivations) {
    cases.push_back({format("mlp_{}", each.name), [=] { return plain_mlp(each.activation); }});
  }
  return cases;
}

}  // namespace sluice::test
