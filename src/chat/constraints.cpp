#include "chat/constraints.h"

#include <algorithm>

#include "base/error.h"

namespace sluice::chat {

std::unique_ptr<Constraint> make_constraint(const Vocabulary& vocabulary, const ReplyFormat& format,
                                            const GenerationOptions& options) {
  const bool budgeted =
      format.reasoning && options.thinking_budget && *options.thinking_budget < options.max_tokens.value_or(INT32_MAX);
  const bool shaped = options.grammar || budgeted;
  const char* words = options.allowed_tokens ? "allowed_token_ids" : !options.bad_words.empty() ? "bad_words" : nullptr;
  // Together they could leave no token at all.
  if (words && shaped) reject(words, "{} cannot be combined with a grammar or a thinking budget", words);
  if (options.grammar && options.min_tokens > 0) reject("min_tokens", "min_tokens cannot be combined with a grammar");
  if (shaped) return make_reply_constraint(vocabulary, format, options);
  return words ? make_word_constraint(vocabulary, options) : nullptr;
}

void ban_padding(std::span<uint32_t> mask, int vocab_size) {
  if (vocab_size % 32 != 0) mask.back() &= (uint32_t{1} << (vocab_size % 32)) - 1;
}

void allow_all(std::span<uint32_t> mask, int vocab_size) {
  std::ranges::fill(mask, ~uint32_t{0});
  ban_padding(mask, vocab_size);
}

}  // namespace sluice::chat
