#include "chat/earlier_calls.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>

#include "base/format.h"
#include "base/json.h"

namespace sluice::chat {
namespace {

// Gives calls the ids that the model was trained on, so that clients can use any.
void renumber_calls(std::vector<Message>& messages, CallSyntax::Ids style) {
  std::unordered_map<std::string, std::string> renamed;
  int count = 0;
  const auto next_id = [&](const std::string& name) {
    return style == CallSyntax::Ids::nine_characters ? sluice::format("call{:05}", count++)
                                                     : sluice::format("functions.{}:{}", name, count++);
  };
  for (Message& message : messages) {
    for (ToolCall& call : message.calls) {
      std::string& id = renamed[call.id];
      call.id = id = next_id(call.name);
    }
    if (message.role != Role::tool) continue;
    const auto known = renamed.find(message.call_id);
    message.call_id = known != renamed.end() ? known->second : next_id(message.name);
  }
}

auto end_of_results(auto first, auto last) {
  return std::find_if(first, last, [](const Message& message) { return message.role != Role::tool; });
}

// Each call gets a turn of its own, which its result follows. Such a turn has room for thoughts but not for text.
std::vector<Message> one_call_a_turn(std::vector<Message> messages) {
  std::vector<Message> turns;
  for (auto next = messages.begin(); next != messages.end();) {
    Message turn = std::move(*next++);
    if (turn.calls.empty()) {
      turns.push_back(std::move(turn));
      continue;
    }
    if (turn.reasoning && !turn.content.empty()) turn.reasoning->append("\n").append(std::exchange(turn.content, {}));
    const auto results_end = end_of_results(next, messages.end());
    std::unordered_multimap<std::string, Message*> results;
    for (auto result = next; result != results_end; ++result) results.emplace(result->call_id, &*result);
    for (ToolCall& call : std::exchange(turn.calls, {})) {
      const auto result = results.extract(call.id);
      turn.calls.push_back(std::move(call));
      turns.push_back(std::exchange(turn, {.role = Role::assistant}));
      if (result) turns.push_back(std::exchange(*result.mapped(), {.role = Role::user}));
    }
    for (; next != results_end; ++next) {
      if (next->role == Role::tool) turns.push_back(std::move(*next));  // it answers none of these calls
    }
  }
  return turns;
}

// Each call gets a message of its own, with the arguments as its content. Results carry no id, so they are put in the
// order of the calls.
std::vector<Message> a_message_for_each_call(std::vector<Message> messages) {
  std::vector<Message> split;
  for (auto next = messages.begin(); next != messages.end(); ++next) {
    const std::vector<ToolCall> calls = std::exchange(next->calls, {});
    if (calls.empty() || !trim_start(next->content).empty()) split.push_back(std::move(*next));
    if (calls.empty()) continue;
    std::unordered_map<std::string_view, size_t> places;
    for (const ToolCall& call : calls) {
      places.emplace(call.id, places.size());
      split.push_back({.role = Role::assistant, .content = call.arguments, .calls = {call}});
    }
    const auto place = [&](const Message& result) {
      const auto found = places.find(result.call_id);
      return found == places.end() ? places.size() : found->second;
    };
    std::ranges::stable_sort(next + 1, end_of_results(next + 1, messages.end()), {}, place);
  }
  return split;
}

void write_into_content(Message& message, const CallSyntax::Frame& frame) {
  std::vector<std::string> calls;
  for (const ToolCall& call : std::exchange(message.calls, {})) {
    calls.push_back(sluice::format("{}{}{}{}{}", frame.before_name, call.name, frame.after_name, call.arguments,
                                   frame.after_arguments));
  }
  if (!calls.empty()) message.content += sluice::format("{}{}{}", frame.start, join(calls, frame.between), frame.end);
}

}  // namespace

void arrange_calls(std::vector<Message>& messages, const CallSyntax& syntax, const CallForm& form) {
  if (syntax.ids != CallSyntax::Ids::any) renumber_calls(messages, syntax.ids);
  if (syntax.one_a_turn) messages = one_call_a_turn(std::move(messages));
  if (form.as_metadata) messages = a_message_for_each_call(std::move(messages));
  if (!form.in_content || syntax.arguments != CallSyntax::Arguments::json) return;
  for (Message& message : messages) write_into_content(message, syntax.frame);
}

void respell_calls(Json& messages, const CallForm& form) {
  for (Json& message : messages) {
    if (form.as_metadata && message["role"] == "tool") message["role"] = "observation";
    if (!message.contains("tool_calls")) continue;
    if (form.as_metadata) message.emplace("metadata", Json(message["tool_calls"][0]["function"]["name"]));
    // gpt-oss's and Cohere's names for the reasoning that led to a call.
    if (const Json reasoning = message.value("reasoning", Json()); !reasoning.is_null()) {
      for (const char* key : {"thinking", "tool_plan"}) message[key] = reasoning;
    }
    if (form.null_content && message["content"] == "") message["content"] = nullptr;
    for (Json& call : message["tool_calls"]) {
      Json& arguments = call["function"]["arguments"];
      if (form.string_arguments) arguments = to_text(arguments);
    }
  }
}

}  // namespace sluice::chat
