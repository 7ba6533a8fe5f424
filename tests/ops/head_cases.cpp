#include <cmath>
#include <limits>

#include "base/format.h"
#include "ops/harness/scenario.h"

namespace sluice::test {
namespace {

constexpr int kWidth = 64;
constexpr int kQwenVocab = 248320;
constexpr float kBan = -std::numeric_limits<float>::infinity();

// The logits after token t are column t % kWidth of the head. They are bf16 numbers, so every device has the same ones,
// and many are equal.
Scenario exact_logits(int vocab, float spread = 2) {
  Builder b;
  const Value x = b.embed(b.one_hot_table(vocab, kWidth, 8));  // its mean square is 1
  b.head({x, op::RmsNorm{std::vector<float>(kWidth, 1), 1e-12F}}, b.matrix(kBf16, vocab, kWidth, spread));
  b.program.values[x.id].kept = false;
  return {b.program, Script(b.program), {.exact_logits = true}, {{Role::logits, DType::f32}}};
}

// Runs a sequence for each admission, which reads its own samples.
void generate(Script& script, std::vector<Step::Admission> admissions, int steps, int top_logprobs = kNoLogprobs) {
  std::vector<Script::Chunk> prompts;
  for (Step::Admission& admission : admissions) {
    admission.slot = static_cast<int>(prompts.size());
    admission.sampling.seed = random_bits(script.steps().size(), admission.slot);
    script.admit(admission);
    prompts.push_back({admission.slot, 1 + admission.slot % 3});
  }
  script.step(prompts);
  script.sample(top_logprobs);
  for (int i = 1; i < steps; ++i) {
    script.decode(1);
    script.sample(top_logprobs);
  }
}

Scenario sampled(int vocab, const SamplingParams& params) {
  Scenario scenario = exact_logits(vocab);
  generate(scenario.script, std::vector<Step::Admission>(9, {.sampling = params}), 12);
  return scenario;
}

const std::vector<std::pair<const char*, SamplingParams>> kFilters{
    {"greedy", {.temperature = 0}},
    {"temperature_1", {}},
    {"cold", {.temperature = 0.05F}},
    {"hot", {.temperature = 5}},
    {"top_k_1", {.top_k = 1}},
    {"top_k_20", {.temperature = 2, .top_k = 20}},
    {"top_k_700", {.temperature = 9, .top_k = 700}},
    {"top_k_past_vocabulary", {.top_k = 1000000}},
    {"top_p_tiny", {.top_p = 1e-6F}},
    {"top_p_half", {.top_p = 0.5F}},
    {"top_p_flat", {.temperature = 9, .top_p = 0.7F}},
    {"min_p", {.temperature = 1.5F, .min_p = 0.2F}},
    {"min_p_1", {.min_p = 1}},
    {"top_k_then_top_p", {.temperature = 0.7F, .top_k = 20, .top_p = 0.6F}},
    {"all_filters", {.temperature = 1.3F, .min_p = 0.1F, .top_k = 300, .top_p = 0.6F}},
};

Scenario every_filter_at_once(int vocab, int copies, int steps, DType logits) {
  Scenario scenario = exact_logits(vocab);
  scenario.gpu_precision[Role::logits] = logits;
  std::vector<Step::Admission> admissions;
  for (int i = 0; i < copies; ++i) {
    for (const auto& [name, params] : kFilters) admissions.push_back({.sampling = params});
  }
  generate(scenario.script, admissions, steps);
  return scenario;
}

// Greedy decoding soon cycles in so small a vocabulary, so the penalties decide most tokens.
Scenario penalised(SamplingParams params, const std::vector<LogitBias>& biases = {}) {
  constexpr int kVocab = 83;
  Scenario scenario = exact_logits(kVocab);
  Random random(3);
  for (const float temperature : {0.0F, 0.5F}) {
    params.temperature = temperature;
    std::vector<Step::Admission> admissions(5, {.sampling = params, .biases = biases});
    for (Step::Admission& admission : admissions) {
      for (int i = 0; params.penalises() && i < 30; ++i) {
        admission.prompt.push_back(random.below(kVocab));
        admission.output.push_back(random.below(kVocab / 4));
      }
    }
    generate(scenario.script, admissions, 25, 2);
  }
  // Slots forget their penalties and biases.
  generate(scenario.script, std::vector<Step::Admission>(5, {.sampling = {.temperature = 0}}), 4);
  return scenario;
}

// The repetition penalty multiplies negative logits.
Scenario negative_logits() {
  std::vector<LogitBias> biases(83);
  for (int token = 0; token < std::ssize(biases); ++token) biases[token] = {token, -9};
  return penalised({.repetition_penalty = 1.4F}, biases);
}

Scenario biased(const std::vector<LogitBias>& biases) {
  Scenario scenario = exact_logits(kMaxLogitBiases + 3);
  generate(scenario.script,
           {{.sampling = {.temperature = 0}, .biases = biases},
            {.biases = biases},
            {.sampling = {.temperature = 0}},
            {.sampling = {.top_k = 5, .top_p = 0.9F}, .biases = biases}},
           12, 1);
  return scenario;
}

Scenario all_but_three_banned() {
  std::vector<LogitBias> biases(kMaxLogitBiases);
  for (int i = 0; i < kMaxLogitBiases; ++i) biases[i] = {i + 2, kBan};
  return biased(biases);
}

Scenario equal_logits() {
  Scenario scenario = exact_logits(5003, 0);
  generate(scenario.script,
           {{.sampling = {.temperature = 0}}, {.sampling = {.top_k = 3}}, {.sampling = {.top_p = 0.1F}}}, 3,
           kMaxTopLogprobs);
  return scenario;
}

// Scores the rows of two prompts beside a sequence that decodes.
void score_prompts(Script& script, int vocab, int rows) {
  Random random(4);
  for (const int slot : {0, 1, 2}) script.admit({.slot = slot, .sampling = {.temperature = 0}});
  Step& step = script.step({{2}, {0, rows}, {1, 2}});
  step.readouts.push_back({.sequence = 0, .top_logprobs = kMaxTopLogprobs});
  for (int row = 0; row + 1 < rows; ++row) {
    step.readouts.push_back({.sequence = 1, .row = row, .token = random.below(vocab), .top_logprobs = row % 6});
  }
  step.readouts.push_back({.sequence = 1, .row = rows - 1, .top_logprobs = 0});
  step.readouts.push_back({.sequence = 2, .row = 0, .token = vocab - 1, .top_logprobs = 1});
}

Scenario exact_logprobs(int vocab, int rows, DType logits) {
  Scenario scenario = exact_logits(vocab);
  scenario.gpu_precision[Role::logits] = logits;
  score_prompts(scenario.script, vocab, rows);
  return scenario;
}

// A slot's last sample outlasts steps that it sits out, and scoring a token does not replace it.
Scenario paused_sequences() {
  Scenario scenario = exact_logits(1003);
  Script& script = scenario.script;
  generate(script, std::vector<Step::Admission>(3), 1);
  script.step({{1}});
  script.sample();
  script.step({{3, 70}});
  script.step({{2}, {3, 5}});
  script.sample(3);
  script.step({{3}, {0}, {1}, {2}});
  script.sample(0);
  return scenario;
}

Scenario projected(const Storage& storage, int vocab, int width, bool tied) {
  Builder b;
  const Matrix weight = b.matrix(storage, vocab, width, 1.5F);
  const Value x = b.embed(tied ? weight : b.matrix(synthetic(WeightFormat::bf16), vocab, width));
  // Without a block between them, a tied head would give each token one huge logit.
  b.head(b.normed(b.add_linear(x, b.normed(x), b.matrix(kBf16, width, width, 5))), weight);
  Scenario scenario{b.program, Script(b.program), {.roundings = 16}};
  for (const int rows : {2, 7, vocab < kQwenVocab ? 150 : 12}) score_prompts(scenario.script, vocab, rows);
  scenario.script.step({{2}}).readouts.push_back({.top_logprobs = 5});
  return scenario;
}

}  // namespace

Cases head_cases() {
  Cases cases{
      {"many_sequences", [] { return every_filter_at_once(1003, 5, 3, DType::f32); }},
      {"bf16_logits", [] { return every_filter_at_once(5003, 1, 6, DType::bf16); }, true},
      {"vocabulary_of_7", [] { return every_filter_at_once(7, 1, 6, DType::f32); }},
      {"vocabulary_of_248320", [] { return every_filter_at_once(kQwenVocab, 1, 2, DType::f32); }},
      {"repetition_penalty", [] { return penalised({.repetition_penalty = 1.7F}); }},
      {"repetition_penalty_negative_logits", negative_logits},
      {"frequency_penalty", [] { return penalised({.frequency_penalty = 0.375F}); }},
      {"presence_penalty", [] { return penalised({.presence_penalty = 1.5F}); }},
      {"penalties_after_biases",
       [] {
         return penalised({1.3F, 0.25F, -0.5F}, {{3, 6}, {70, 5}, {71, kBan}});
       }},
      {"biases_add_up",
       [] {
         return biased({{7, 4}, {900, 5.5F}, {7, 4}, {7, -1}});
       }},
      {"biases_expire",
       [] {
         return biased({{7, 100, 4}, {8, 50, 7}, {9, 70}, {9, kBan, 9}});
       }},
      {"all_but_three_banned", all_but_three_banned},
      {"equal_logits", equal_logits},
      {"logprobs", [] { return exact_logprobs(5003, 70, DType::f32); }},
      {"logprobs_bf16_logits", [] { return exact_logprobs(5003, 70, DType::bf16); }, true},
      {"logprobs_of_248320", [] { return exact_logprobs(kQwenVocab, 6, DType::f32); }},
      {"paused_sequences", paused_sequences},
      {"tied", [] { return projected(kBf16, 1003, 192, true); }},
      {"tied_synthetic", [] { return projected(synthetic(WeightFormat::bf16), 1024, 128, true); }},
      {"bf16_248320x256", [] { return projected(synthetic(WeightFormat::bf16), kQwenVocab, 256, true); }, true},
      {"nvfp4_248320x256", [] { return projected(synthetic(WeightFormat::nvfp4), kQwenVocab, 256, false); }, true},
  };
  for (const auto& filter : kFilters) cases.push_back({filter.first, [=] { return sampled(2003, filter.second); }});
  for (const Storage& storage : kCommonStorages) {
    cases.push_back({format("untied_{}", storage.name), [=] { return projected(storage, 1003, 192, false); }});
  }
  return cases;
}

}  // namespace sluice::test
