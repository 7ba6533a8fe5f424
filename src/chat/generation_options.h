#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/step.h"

namespace sluice::grammar {
class Grammar;
}

namespace sluice::chat {

// The shape that an answer must have.
struct OutputFormat {
  enum class Kind { json_schema, regex, choice, grammar, structural_tag };

  Kind kind = Kind::json_schema;
  std::string source;        // of a choice: a JSON array of strings
  std::string field;         // of the request
  bool single_line = false;  // JSON has no whitespace but a space after each comma and colon
};

// A reply ends once a pattern of `shortest` to `longest` tokens has come `count` times in a row.
struct RepetitionLimit {
  int shortest = 1;
  int longest = 0;
  int count = 2;
};

struct GenerationOptions {
  SamplingParams sampling;        // start from TextModel::defaults(); its seed is replaced by the next field
  std::optional<uint64_t> seed;   // a prompt's choice i uses seed + i; unset: random
  int n = 1;                      // choices for each prompt
  std::optional<int> max_tokens;  // unset: the model's default, or all that fits
  int min_tokens = 0;
  std::vector<LogitBias> biases;

  std::optional<OutputFormat> output;
  std::shared_ptr<const grammar::Grammar> grammar;  // of `output` and the prompt's tools; Grammars sets it
  std::optional<int> thinking_budget;               // tokens of reasoning
  std::optional<std::vector<Token>> allowed_tokens;
  std::vector<std::string> bad_words;

  std::vector<std::string> stop;  // none is empty; looked for in the answer, not in the reasoning
  std::vector<Token> stop_tokens;
  RepetitionLimit repetition;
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
