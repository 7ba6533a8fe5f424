#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/step.h"

namespace sluice::chat {

struct GenerationOptions {
  SamplingParams sampling;        // start from TextModel::defaults(); its seed is replaced by the next field
  std::optional<uint64_t> seed;   // a prompt's choice i uses seed + i; unset: random
  int n = 1;                      // choices for each prompt
  std::optional<int> max_tokens;  // unset: the model's default, or all that fits
  int min_tokens = 0;
  std::vector<LogitBias> biases;

  std::vector<std::string> stop;  // none is empty; looked for in the answer, not in the reasoning
  std::vector<Token> stop_tokens;
  bool ignore_eos = false;
  bool include_stop = false;  // keeps the stop string or token in the text
  bool skip_special_tokens = true;
  bool include_reasoning = true;

  int top_logprobs = kNoLogprobs;
  int prompt_top_logprobs = kNoLogprobs;
  int priority = 0;
  std::string cache_salt;
};

}  // namespace sluice::chat
