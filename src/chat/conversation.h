#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "image/link.h"

// What every dialect's request becomes. Free-form JSON is kept as text.
namespace sluice::chat {

enum class Role { system, user, assistant, tool };

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // a JSON object
};

struct Illustration {
  size_t offset = 0;  // in the message's content
  image::Link link;
};

struct Message {
  Role role = Role::user;
  std::string content;
  std::optional<std::string> reasoning;  // of an assistant
  std::vector<ToolCall> calls;           // of an assistant
  std::string call_id;                   // the call that a tool answers
  std::string name;                      // of the speaker or the tool
  std::vector<Illustration> images;      // in order
};

struct Tool {
  std::string name;
  std::optional<std::string> description;
  std::string parameters;  // a JSON Schema, or empty
  bool strict = false;     // a grammar holds the arguments to it
};

enum class ToolUse {
  none,  // the model sees the tools, but its reply is not searched for calls
  one,   // calls after the first are dropped
  many,
};

struct ToolChoice {
  ToolUse use = ToolUse::many;
  bool required = false;                          // the answer consists of calls
  std::optional<std::vector<std::string>> names;  // of the only tools that may be called
};

// How the rendered conversation ends.
enum class Ending {
  new_turn,   // with the opening of an assistant's turn
  open_turn,  // inside the last message, which the model continues
  closed,     // after the last message
};

struct Conversation {
  std::vector<Message> messages;
  std::vector<Tool> tools;
  ToolChoice tool_choice;
  Ending ending = Ending::new_turn;
  std::string template_arguments;  // a JSON object such as {"enable_thinking": false}, or empty
  std::string chat_template;       // in place of the model's, or empty
};

// What a reranker judges.
struct Pair {
  std::string_view query, document;
  std::optional<std::string> instruction;
};

}  // namespace sluice::chat
