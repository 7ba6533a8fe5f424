#pragma once

#include <string_view>
#include <vector>

#include "chat/conversation.h"
#include "chat/markers.h"

namespace sluice::chat {

// How a family of models marks its reasoning.
struct ReasoningSyntax {
  struct Wrapper {
    std::string_view open, close;
    bool needs_reasoning = false;  // otherwise it is taken for the answer's own text
  };

  Markers names;  // for --reasoning-parser
  Markers signs;  // a template that holds all of these uses this syntax
  std::string_view open, close;
  std::vector<Wrapper> wrappers;  // may enclose the answer, and are dropped
  bool harmony = false;           // a reply is a series of messages, as HarmonySplitter describes
};

constexpr std::string_view kGemmaQuote = R"(<|"|>)";

// How a family of models writes tool calls.
struct CallSyntax {
  // The ids that the template expects in a conversation's earlier calls.
  enum class Ids { any, nine_characters, name_and_index };

  // A JSON object, a tag for each, or literals in the way of a language.
  enum class Arguments { json, qwen_tags, glm_tags, python, gemma };

  // The one spelling that a grammar allows, where a parser takes several.
  struct Frame {
    std::string_view start, before_name, after_name, after_arguments, between, end;
    std::string_view before_number;                       // if a call starts with one, before `before_name`
    std::string_view before_key, after_key, after_value;  // of tags
  };

  Markers names;  // for --tool-call-parser
  Markers signs;
  Markers openers;     // start a call anywhere in the text
  Markers name_ends;   // if a call may start with its bare name: what follows that name
  Markers separators;  // dropped after a call
  Arguments arguments = Arguments::json;
  Ids ids = Ids::any;
  Frame frame;
  bool one_a_turn = false;  // the model stops after a call, and the template shows one in a message

  // A call is a message of its own, whose first line is the function's name. The opener starts any later message.
  bool named_messages = false;

  // Whether calls are a JSON object or a Python list with nothing before it.
  bool is_bare() const { return frame.start == "[" || (frame.start.empty() && frame.before_name.starts_with('{')); }
};

// The syntax called `name`, or if that is empty the one that the template shows, or null. Throws Error on a bad name.
const ReasoningSyntax* choose_reasoning_syntax(std::string_view name, std::string_view template_source);
const CallSyntax* choose_call_syntax(std::string_view name, std::string_view template_source);

// Whether any syntax writes its calls with this special token.
bool is_call_markup(std::string_view token);

// What to expect in the reply to one prompt.
struct ReplyFormat {
  const ReasoningSyntax* reasoning = nullptr;
  bool starts_in_reasoning = false;  // the prompt has opened it
  bool starts_in_answer = false;     // the prompt has closed it, or has begun the answer
  const CallSyntax* calls = nullptr;
  std::vector<Tool> tools;  // that may be called
  bool one_call = false;
  bool must_call = false;
  bool tools_left_out = false;  // the prompt shows more

  // Whether a grammar governs the calls. Then only what has passed through it counts as one.
  bool has_call_grammar() const;

  // Whether the answer is a message of its own, after one of reasoning.
  bool has_headers() const { return reasoning && reasoning->harmony && !starts_in_answer; }

  const Tool* find_tool(std::string_view name) const;

  // Whether the parsers must see this special token even when those are skipped.
  bool is_markup(std::string_view token) const;
};

}  // namespace sluice::chat
