#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/step.h"

namespace sluice {

// One sequence to generate, in tokens alone.
struct Request {
  std::vector<Token> prompt;
  SamplingParams sampling;
  std::vector<LogitBias> biases;
  std::vector<Token> stop_tokens;  // the model's end tokens too, unless they are to be ignored
  int max_tokens = 16;             // cut to what fits the context; 0 only scores the prompt
  int min_tokens = 0;              // stop tokens are banned until there are this many
  int top_logprobs = kNoLogprobs;
  int prompt_top_logprobs = kNoLogprobs;
  int priority = 0;  // lower goes first
};

enum class FinishReason { stop, length, cancelled, error };

// What a request has gained since its last Update.
struct Update {
  std::vector<ScoredToken> prompt_scores;  // of prompt[1..], whole, in the first update
  std::vector<ScoredToken> tokens;         // a stop token is included
  std::optional<FinishReason> finish;      // set in the last update, which every request gets
  std::string error;
};

// Runs on the engine's thread, so it must only hand the update on.
using Listener = std::function<void(Update)>;

}  // namespace sluice
