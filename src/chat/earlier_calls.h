#pragma once

#include <array>
#include <vector>

#include "base/json_fwd.h"
#include "chat/conversation.h"
#include "chat/reply_format.h"

// Giving a conversation's earlier calls to a template as the model saw them in training, whatever the client sent.
namespace sluice::chat {

// What a template needs before it shows a call.
struct CallForm {
  bool null_content = false;      // in place of an empty one
  bool string_arguments = false;  // in place of an object
  bool in_content = false;        // it shows none, so they are written out as the model wrote them
  bool as_metadata = false;       // GLM-4's: a message's `metadata` names the function, and results are observations
};

// In the order in which to try them.
inline constexpr std::array<CallForm, 4> kCallForms{{{}, {true, false}, {false, true}, {true, true}}};

void arrange_calls(std::vector<Message>& messages, const CallSyntax& syntax, const CallForm& form);

// The rest of the work, on messages as the template gets them.
void respell_calls(Json& messages, const CallForm& form);

}  // namespace sluice::chat
