#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "chat/generation_options.h"
#include "chat/reply_format.h"
#include "chat/text_model.h"
#include "engine/constraint.h"

namespace sluice::chat {

// What a constraint needs to know of the model.
struct Vocabulary {
  const TextModel& text;  // outlives the constraint
  int size = 0;
  std::vector<Token> ends;
};

// Null if `options` leave the reply free. Throws BadRequest.
std::unique_ptr<Constraint> make_constraint(const Vocabulary& vocabulary, const ReplyFormat& format,
                                            const GenerationOptions& options);

// Its two kinds: for `grammar` and `thinking_budget`, and for `allowed_tokens` and `bad_words`.
std::unique_ptr<Constraint> make_reply_constraint(const Vocabulary& vocabulary, const ReplyFormat& format,
                                                  const GenerationOptions& options);
std::unique_ptr<Constraint> make_word_constraint(const Vocabulary& vocabulary, const GenerationOptions& options);

inline void set_allowed(std::span<uint32_t> mask, Token token, bool allowed) {
  const uint32_t bit = uint32_t{1} << (token % 32);
  mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

void allow_all(std::span<uint32_t> mask, int vocab_size);
void ban_padding(std::span<uint32_t> mask, int vocab_size);  // the last word's bits that stand for no token

}  // namespace sluice::chat
