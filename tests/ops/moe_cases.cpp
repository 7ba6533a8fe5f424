#include <algorithm>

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

}  // namespace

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
