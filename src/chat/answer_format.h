#pragma once

#include <optional>
#include <string>

#include "chat/generation_options.h"
#include "chat/reply_format.h"

namespace sluice::chat {

// The grammar::Compiler's input.
struct AnswerFormat {
  std::string source;
  bool marked = false;
};

// That of what follows the reasoning: calls that fit their tools, or text that fits `output`.
// Throws BadRequest.
AnswerFormat answer_format(const ReplyFormat& reply, const std::optional<OutputFormat>& output);

}  // namespace sluice::chat
