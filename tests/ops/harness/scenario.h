#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/harness/builder.h"
#include "ops/harness/script.h"

namespace sluice::test {

// An element may be off by `roundings` times the device's rounding error, relative to its own size plus its row's root
// mean square. Over a whole step, a third of that is allowed.
struct Tolerance {
  double roundings = 4;
  Role coarsest = Role::linear_input;  // the rounding error is that of this role or of a product's input
  bool elementwise = false;            // relative to the element's own size alone
  bool exact_logits = false;           // so tokens and ranks must be equal, not only log probabilities close
  bool all_f32 = false;                // no op rounds, whatever the device
};

struct Scenario {
  Program program;
  Script script;
  Tolerance tolerance;
  PrecisionOverrides gpu_precision, cpu_precision;
};

struct Case {
  std::string name;
  std::function<Scenario()> make;
  bool gpu_only = false;  // it is too large for a small CPU, or needs a precision that only the GPU has
  bool cpu_only = false;
};

using Cases = std::vector<Case>;

Cases linear_cases();
Cases tiling_cases();  // small, for every tiling of a GEMM
Cases attention_cases();
Cases delta_cases();
Cases moe_cases();
Cases head_cases();
Cases stack_cases();
Cases draft_cases();
Cases format_cases();
Cases row_cases();
Cases variant_cases();  // of attention
Cases latent_cases();
Cases kda_cases();
Cases mamba_cases();
Cases routing_cases();
Cases signal_cases();

struct StepResult {
  std::vector<std::vector<float>> values;  // by id; empty unless kept
  std::vector<ScoredToken> tokens;
  std::vector<Token> drafts;  // with the tokens that they follow, if the step has masks
  std::vector<float> vectors;
};

using Trace = std::vector<StepResult>;

// Keeps two steps in flight if the program keeps no value. Fails if a story takes another course.
Trace play(Executor& executor, const Program& program, const Script& script);

Trace play_on_reference(const Program& program, const Script& script);

// One prompt that holds the vocabulary in order.
StepResult every_token_on_reference(const Program& program);

// Plays the scenario twice on one executor. Returns what differs from `expected` or between the two, or nothing.
std::string differences(const Backend& backend, const Precision& precision, const Scenario& scenario,
                        const Trace& expected);

}  // namespace sluice::test
