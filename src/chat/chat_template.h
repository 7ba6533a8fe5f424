#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/conversation.h"
#include "chat/earlier_calls.h"
#include "chat/reply_format.h"
#include "text/jinja/template.h"

namespace sluice::chat {

struct ChatTemplateOptions {
  std::string source;
  std::string tool_source;       // for conversations with tools, if the model has a template of its own for them
  std::string variables = "{}";  // a JSON object of special tokens and default arguments
  std::string reasoning_parser;  // as in TextOptions
  std::string tool_call_parser;
};

// Renders conversations as transformers' apply_chat_template does, and knows what the replies look like.
class ChatTemplate {
 public:
  struct Rendering {
    std::string text;
    ReplyFormat format;
    std::string_view transient;  // the end of the text, which the next turn's rendering will not repeat
  };

  explicit ChatTemplate(const ChatTemplateOptions& options);
  ~ChatTemplate();

  // Throws BadRequest.
  Rendering render(const Conversation& conversation) const;

  // A reranker's template has the roles `query` and `document`.
  bool takes_pairs() const { return takes_pairs_; }
  std::string render_pair(const Pair& pair) const;

  const ReasoningSyntax* reasoning() const { return reasoning_; }

 private:
  std::string render_text(const std::vector<Message>& messages, const Conversation& conversation) const;
  bool shows_system_message_after(std::vector<Message> history) const;
  bool shows_tools() const;
  bool shows_calls() const;
  bool shows_placeholder(const std::vector<Message>& messages, const Conversation& settings) const;
  std::string transient_ending(const char* template_arguments) const;

  jinja::Template template_;
  std::optional<jinja::Template> tool_template_;
  std::unique_ptr<const Json> variables_;
  const ReasoningSyntax* reasoning_;
  const CallSyntax* calls_;
  std::vector<std::string> transient_endings_;
  CallForm call_form_;
  bool takes_tools_ = false;
  bool takes_first_system_message_ = false;
  bool takes_late_system_messages_ = false;
  bool takes_pairs_ = false;
};

}  // namespace sluice::chat
