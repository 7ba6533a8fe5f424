#pragma once

#include <optional>
#include <string>

#include "chat/generation_options.h"
#include "chat/reply_format.h"

namespace sluice::chat {

// The grammar::Compiler's input for what follows the reasoning: calls that fit their tools, or text that fits `output`.
// Throws BadRequest.
std::string answer_format(const ReplyFormat& reply, const std::optional<OutputFormat>& output);

}  // namespace sluice::chat
