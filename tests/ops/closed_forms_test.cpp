#include <gmock/gmock.h>

#include <cmath>

#include "backends/reference/backend.h"
#include "base/error.h"
#include "ops/harness/scenario.h"

// The reference against results that can be worked out by hand.
namespace sluice::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kWidth = 64;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }

std::vector<float> run(const Builder& b, Value value, const std::vector<Token>& tokens) {
  Script script(b.program);
  script.step({{0, static_cast<int>(tokens.size())}}).tokens = tokens;
  return play_on_reference(b.program, script).front().values[value.id];
}

Matrix constant(Builder& b, int rows, float value) {
  return b.bf16_matrix(rows, kWidth, [=](int, int) { return value; });
}

TEST(Reference, NormalisesProjectsAndAddsTheResidual) {
  Builder b;
  const Value x = b.embed(b.one_hot_table(1, kWidth, 16));
  // The mean square is 4, so the norm makes the 16 into 16 * 6 / sqrt(4 + 5).
  const Value y = b.add_linear(x, {x, op::RmsNorm{std::vector<float>(kWidth, 6), 5}}, constant(b, kWidth, 0.5F));
  const std::vector<float> got = run(b, y, {0});
  EXPECT_FLOAT_EQ(got[0], 32);
  EXPECT_FLOAT_EQ(got[1], 16);
}

TEST(Reference, AttentionDependsOnTheDistanceBetweenPositions) {
  // Every query and key is the first unit vector, the gates are 1, and token t has the value t.
  Builder b;
  const Value x = b.embed(b.one_hot_table(2, kWidth));
  const Matrix weights = b.bf16_matrix(4 * kWidth, kWidth, [](int r, int token) {
    return static_cast<float>(r >= 3 * kWidth ? token : r / kWidth == 1 || r % kWidth == 0);
  });
  const Value y = b.add(op::Attention{
      .qkv = b.linear({x}, weights), .shape = {1, 1, kWidth, true}, .frequencies = {0.5F}, .score_scale = 3});
  const std::vector<float> got = run(b, y, {0, 1});
  EXPECT_EQ(got[0], 0);
  EXPECT_NEAR(got[kWidth], sigmoid(3 - 3 * std::cos(0.5)) * sigmoid(1), 1e-6);
}

TEST(Reference, TheDeltaRuleMovesTheStateTowardsTheValue) {
  // With equal inputs q and k are parallel, so S k follows s = decay s + beta (v - decay s).
  Builder b;
  const op::GatedDelta::Shape shape = delta_shape(1, 1);
  const Value x = b.embed(b.one_hot_table(1, kWidth));
  op::GatedDelta delta = b.gated_delta(b.linears({x}, {{{constant(b, shape.channels(), 1)}},
                                                       {{constant(b, 128, 2)}},
                                                       {{constant(b, 1, 1), constant(b, 1, -1)}}}),
                                       shape);
  for (size_t i = 0; i < delta.conv.size(); ++i) delta.conv[i] = static_cast<float>(i % 4);
  delta.decay_rate = {2};
  delta.dt_bias = {1};
  delta.norm = {std::vector<float>(128, 3), 1};
  const std::vector<float> got = run(b, b.add(delta), {0, 0, 0});

  const double decay = 0.25;  // exp(-2 softplus(0))
  double state = 0;
  size_t row = 0;
  for (const double convolved : {3, 3 + 2, 3 + 2 + 1}) {
    state = decay * state + sigmoid(1) * (silu(convolved) - decay * state);
    const double recalled = state / std::sqrt(128);
    EXPECT_NEAR(got[128 * row++], 3 * recalled / std::sqrt(recalled * recalled + 1) * silu(2), 1e-5);
  }
}

TEST(Reference, MixesTheChosenExperts) {
  Builder b;
  const Value x = b.embed(b.one_hot_table(1, kWidth));
  const auto expert = [&](float size) {
    return op::Moe::Expert{constant(b, kWidth, 1), constant(b, kWidth, size), constant(b, kWidth, 1.0F / kWidth)};
  };
  // Experts 0 and 2 tie for second place.
  const Value y = b.add(op::Moe{.input = {x},
                                .router = b.bf16_matrix(3, kWidth, [](int r, int) { return r == 1 ? 1.0F : 0.0F; }),
                                .top_k = 2,
                                .experts = {expert(2), expert(3), expert(100)},
                                .shared = expert(5),
                                .shared_gate = constant(b, 1, -2),
                                .residual = x});
  EXPECT_NEAR(run(b, y, {0})[0], 1 + silu(1) * (2 * sigmoid(-1) + 3 * sigmoid(1) + 5 * sigmoid(-2)), 1e-5);
}

// Logits of 2, 1, 0 and -1, whatever the input.
Program four_tokens() {
  Builder b;
  const Value x = b.embed(b.one_hot_table(4, kWidth));
  b.head({x}, b.bf16_matrix(4, kWidth, [](int token, int) { return static_cast<float>(2 - token); }));
  return b.program;
}

void expect_frequencies(const Step::Admission& admission, const std::vector<double>& weights) {
  constexpr int kDraws = 2000;
  const Program program = four_tokens();
  Script script(program);
  for (int seed = 0; seed < kDraws; ++seed) {
    Step::Admission seeded = admission;
    seeded.sampling.seed = seed;
    script.admit(seeded);
    script.step({{0}});
    script.sample();
  }
  std::vector<double> counts(4);
  for (const StepResult& result : play_on_reference(program, script)) ++counts[result.tokens[0].token];
  const double total = weights[0] + weights[1] + weights[2] + weights[3];
  for (int token = 0; token < 4; ++token) {
    const double p = weights[token] / total;
    EXPECT_NEAR(counts[token], kDraws * p, 4 * std::sqrt(kDraws * p * (1 - p))) << "token " << token;
  }
}

TEST(Reference, SamplesWithTheFilteredProbabilities) {
  const double e = std::exp(1);
  expect_frequencies({.sampling = {.temperature = 0.5F}}, {std::pow(e, 6), std::pow(e, 4), e * e, 1});
  expect_frequencies({.sampling = {.top_k = 3}}, {e * e, e, 1, 0});
  expect_frequencies({.sampling = {.min_p = 0.2F}}, {e, 1, 0, 0});
  expect_frequencies({.sampling = {.top_p = 0.7F}}, {e, 1, 0, 0});
  // The first token holds 64% of all four, but 73% of the top two.
  expect_frequencies({.sampling = {.top_k = 2, .top_p = 0.7F}}, {1, 0, 0, 0});
  // The logits become 2 / 2, 1 / 2 - 2 * 0.5 - 0.5, 0 + 1 and (-1 + 0.5) * 2.
  expect_frequencies({.sampling = {2, 0.5F, 0.5F}, .biases = {{2, 1}, {3, 0.5F}}, .prompt = {0, 3}, .output = {1, 1}},
                     {e, 1 / e, e, 1 / e});
}

TEST(Reference, ScoresWithTheRawLogits) {
  const Program program = four_tokens();
  Script script(program);
  script.admit({.sampling = {.temperature = 0}, .biases = {{2, 50}}});
  script.step({{0}});
  script.sample(1);
  const ScoredToken scored = play_on_reference(program, script).front().tokens.at(0);
  const double normaliser = std::log(std::exp(2) + std::exp(1) + 1 + std::exp(-1));
  EXPECT_EQ(scored.token, 2);
  EXPECT_EQ(scored.rank, 3);
  EXPECT_NEAR(scored.logprob, -normaliser, 1e-6);
  EXPECT_EQ(scored.top.at(0).token, 0);
  EXPECT_NEAR(scored.top.at(0).logprob, 2 - normaliser, 1e-6);
}

TEST(Reference, RefusesStepsThatBreakTheRules) {
  const Program program = four_tokens();
  const auto expect_refusal = [&](const char* rule, void (*spoil)(Step&)) {
    Script script(program);
    Step step = script.step({{0}, {1, 2}});
    spoil(step);
    const auto executor = reference::make_backend()->load(program, {}, script.capacity());
    EXPECT_THAT([&] { executor->submit(step); }, ThrowsMessage<Error>(HasSubstr(rule)));
  };
  expect_refusal("admitted", [](Step& step) { step.admissions.pop_back(); });
  expect_refusal("needs a page", [](Step& step) { step.pages.pop_back(); });
  expect_refusal("must not be shared", [](Step& step) { step.pages[1].page = step.pages[0].page; });
  expect_refusal("another slot", [](Step& step) { step.state_copies.push_back({1, 1}); });
  expect_refusal("within the capacity", [](Step& step) { step.page_copies.push_back({0, -1}); });
  expect_refusal("must start at 0", [](Step& step) { step.admissions[0].position = -1; });
  expect_refusal("continue", [](Step& step) { step.sequences[0].position = 1; });
  expect_refusal("come first", [](Step& step) { std::swap(step.sequences[0], step.sequences[1]); });
  expect_refusal("after a sample", [](Step& step) { step.tokens[0] = kLastSampled; });
  expect_refusal("last row", [](Step& step) { step.readouts.push_back({.sequence = 1}); });
}

}  // namespace
}  // namespace sluice::test
