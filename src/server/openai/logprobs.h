#pragma once

#include <span>
#include <string>

#include "runtime/sampling.h"
#include "server/json_text.h"
#include "text/tokenizer.h"

namespace sluice::server {

// Writes log probabilities in the three shapes that clients expect.
class LogprobWriter {
 public:
  // Without a tokenizer, tokens are called "token_id:N".
  explicit LogprobWriter(const Tokenizer* tokenizer) : tokenizer_(tokenizer) {}

  JsonText for_chat(std::span<const ScoredToken> tokens) const;

  // `echoed` is the prompt or empty, and `prompt_scores` are of all but its first token. `offset` counts characters
  // and moves on.
  JsonText for_completion(std::span<const Token> echoed, std::span<const ScoredToken> prompt_scores,
                          std::span<const ScoredToken> tokens, int64_t& offset) const;

  // vLLM's prompt_logprobs.
  JsonText for_prompt(std::span<const ScoredToken> prompt_scores) const;

 private:
  std::string name(Token token) const;
  JsonText chat_entry(Token token, float logprob) const;
  JsonText alternatives(const ScoredToken& scored) const;

  const Tokenizer* tokenizer_;
};

}  // namespace sluice::server
