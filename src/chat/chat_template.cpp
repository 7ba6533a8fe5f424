#include "chat/chat_template.h"

#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/json.h"

namespace sluice::chat {
namespace {

constexpr size_t kMaxTemplateArguments = 256;

// Stands in a message so that its place in the rendered text can be found.
constexpr std::string_view kPlaceholder = "SLUICE_PLACEHOLDER";

// Many templates take one system message, at the start, and some take none. Leading ones are merged. One that the
// template would refuse or drop becomes user text in its place, since moving it up would change the prompt's prefix.
std::vector<Message> place_system_messages(const std::vector<Message>& messages, bool takes_first, bool takes_late) {
  std::vector<Message> placed;
  bool leading = true;
  bool last_was_system = false;
  for (Message message : messages) {
    const bool system = message.role == Role::system;
    leading = leading && system;
    if (system && !(leading ? takes_first : takes_late)) message.role = Role::user;
    if (!placed.empty() && placed.back().role == message.role && (system || last_was_system)) {
      Message& merged = placed.back();
      merged.content += "\n\n";
      for (auto& [offset, link] : message.images)
        merged.images.push_back({merged.content.size() + offset, std::move(link)});
      merged.content += message.content;
    } else {
      placed.push_back(std::move(message));
    }
    last_was_system = system;
  }
  return placed;
}

Json as_json(const ToolCall& call) {
  Json json = Json::object();
  json["id"] = call.id;
  json["type"] = "function";
  json["function"]["name"] = call.name;
  json["function"]["arguments"] = parse_json(call.arguments, "a tool call's arguments");
  return json;
}

// A list of parts only if there are images, since many templates take nothing but a string.
Json content_of(const Message& message) {
  if (message.images.empty()) return message.content;
  Json parts = Json::array();
  size_t written = 0;
  const auto write_up_to = [&](size_t end) {
    if (end > written) parts.push_back({{"type", "text"}, {"text", message.content.substr(written, end - written)}});
    written = end;
  };
  for (const Illustration& image : message.images) {
    write_up_to(image.offset);
    parts.push_back(Json::object({{"type", "image"}}));
  }
  write_up_to(message.content.size());
  return parts;
}

Json as_json(const Message& message) {
  constexpr std::array kRoles{"system", "user", "assistant", "tool"};
  Json json = Json::object();
  json["role"] = kRoles[static_cast<size_t>(message.role)];
  json["content"] = content_of(message);
  if (message.reasoning) {
    for (const char* key : {"reasoning", "reasoning_content"}) json[key] = *message.reasoning;
  }
  for (const ToolCall& call : message.calls) json["tool_calls"].push_back(as_json(call));
  if (!message.call_id.empty()) json["tool_call_id"] = message.call_id;
  if (!message.name.empty()) json["name"] = message.name;
  return json;
}

Json as_json(const Tool& tool) {
  Json json = Json::object();
  json["type"] = "function";
  json["function"]["name"] = tool.name;
  if (tool.description) json["function"]["description"] = *tool.description;
  if (!tool.parameters.empty()) json["function"]["parameters"] = parse_json(tool.parameters, "a tool's parameters");
  return json;
}

// Null if there are none, as transformers passes absent tools.
template <typename Item>
Json as_json(const std::vector<Item>& items) {
  Json json;
  for (const Item& item : items) json.push_back(as_json(item));
  return json;
}

void add_arguments(Json& variables, const Json& arguments) {
  constexpr const char* kField = "chat_template_kwargs";
  if (!arguments.is_object() || arguments.size() > kMaxTemplateArguments) {
    reject(kField, "{} must be an object of at most {} keys", kField, kMaxTemplateArguments);
  }
  for (const char* own : {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}) {
    if (arguments.contains(own)) reject(kField, "{} must not set '{}'", kField, own);
  }
  for (const auto& argument : arguments.items()) variables[argument.key()] = argument.value();
}

bool opens_reasoning(const ReasoningSyntax& syntax, std::string_view prompt, const Conversation& conversation) {
  if (conversation.ending != Ending::open_turn) return trim_end(prompt).ends_with(syntax.open);
  const std::string_view begun = conversation.messages.back().content;
  return trim_start(begun).starts_with(syntax.open) && begun.find(syntax.close) == std::string_view::npos;
}

std::vector<Tool> callable_tools(const Conversation& conversation) {
  const auto& names = conversation.tool_choice.names;
  if (!names) return conversation.tools;
  std::unordered_set<std::string_view> unseen(names->begin(), names->end());
  std::vector<Tool> tools;
  for (const Tool& tool : conversation.tools) {
    if (unseen.erase(tool.name) > 0) tools.push_back(tool);
  }
  if (!unseen.empty())
    reject("tool_choice", "tool_choice names '{:.64}', which is not among the tools", *unseen.begin());
  if (tools.empty()) reject("tool_choice", "tool_choice must allow at least one tool");
  return tools;
}

Tool probing_tool(std::string_view name) {
  return {
      std::string(name), "Finds.",
      R"({"type": "object", "properties": {"text": {"type": "string", "description": "What."}}, "required": ["text"]})"};
}

jinja::Template parse_template(const std::string& source) {
  try {
    return jinja::Template(source);
  } catch (const Error& error) {
    fail("the chat template cannot be used: {}", error.what());
  }
}

}  // namespace

ChatTemplate::ChatTemplate(const ChatTemplateOptions& options)
    : template_(parse_template(options.source)),
      reasoning_(choose_reasoning_syntax(options.reasoning_parser, options.source)),
      calls_(choose_call_syntax(options.tool_call_parser, options.source + options.tool_source)) {
  if (!options.tool_source.empty()) tool_template_.emplace(parse_template(options.tool_source));
  takes_pairs_ =
      options.source.find("\"query\"") != std::string::npos || options.source.find("'query'") != std::string::npos;
  Json variables = Json::object();
  variables["documents"] = nullptr;
  add_arguments(variables, parse_json(options.variables, "the template's variables"));
  variables_ = std::make_unique<const Json>(std::move(variables));
  takes_first_system_message_ = shows_system_message_after({});
  takes_late_system_messages_ = shows_system_message_after({{Role::user, "Hello."}, {Role::assistant, "Hello."}});
  if (calls_) {
    takes_tools_ = !options.tool_call_parser.empty() || shows_tools();
    const auto works = [&](const CallForm& form) {
      call_form_ = form;
      return shows_calls();
    };
    const bool reads_calls = (options.source + options.tool_source).find("tool_calls") != std::string::npos;
    if (std::ranges::none_of(kCallForms, works)) {
      call_form_ = {};
      (calls_->named_messages ? call_form_.as_metadata : call_form_.in_content) = !reads_calls;
    }
  }
  for (const char* arguments : {"", R"({"enable_thinking": true})", R"({"enable_thinking": false})"}) {
    transient_endings_.push_back(transient_ending(arguments));
  }
}

ChatTemplate::~ChatTemplate() = default;

ChatTemplate::Rendering ChatTemplate::render(const Conversation& conversation) const {
  if (conversation.messages.empty()) reject("messages", "messages must not be empty");
  const bool may_call = !conversation.tools.empty() && conversation.tool_choice.use != ToolUse::none;
  if (conversation.tool_choice.required && !may_call)
    reject("tool_choice", "tool_choice asks for a call, but there are no tools");
  if (may_call && !calls_) {
    reject("tools",
           "tools cannot be used, because this model's chat template shows no known format for calls. Start the "
           "server with --tool-call-parser, or set tool_choice to 'none'.");
  }
  if (may_call && !takes_tools_) {
    reject("tools",
           "tools cannot be used, because this model's chat template does not show them to it. Start the server with "
           "a --chat-template that does, or with --tool-call-parser if your prompts describe the tools.");
  }

  std::vector<Message> messages =
      place_system_messages(conversation.messages, takes_first_system_message_, takes_late_system_messages_);
  if (calls_) arrange_calls(messages, *calls_, call_form_);
  if (conversation.ending == Ending::open_turn) messages.back().content.append(kPlaceholder).append(" ");

  Rendering rendering{.text = render_text(messages, conversation)};
  if (conversation.ending == Ending::open_turn) {
    std::string& text = rendering.text;
    const size_t end = text.rfind(kPlaceholder);
    if (end == std::string::npos) reject("messages", "the chat template drops the message that is to be continued");
    // A template that trimmed the space after the placeholder would have trimmed the message too.
    const bool trims = text[end + kPlaceholder.size()] != ' ';
    text.resize(end);
    if (trims && !trim_end(conversation.messages.back().content).empty()) text.resize(trim_end(text).size());
  }

  for (const std::string& ending : transient_endings_) {
    if (ending.size() > rendering.transient.size() && rendering.text.ends_with(ending)) rendering.transient = ending;
  }

  ReplyFormat& format = rendering.format;
  format.reasoning = reasoning_;
  format.starts_in_reasoning = reasoning_ && opens_reasoning(*reasoning_, rendering.text, conversation);
  format.starts_in_answer =
      reasoning_ && !format.starts_in_reasoning &&
      (conversation.ending == Ending::open_turn || trim_end(rendering.text).ends_with(reasoning_->close));
  if (may_call) {
    format.calls = calls_;
    format.tools = callable_tools(conversation);
    format.one_call = conversation.tool_choice.use == ToolUse::one;
    format.must_call = conversation.tool_choice.required;
    format.tools_left_out = format.tools.size() < conversation.tools.size();
  }
  return rendering;
}

std::string ChatTemplate::render_pair(const Pair& pair) const {
  Json variables = *variables_, messages = Json::array();
  const auto add = [&](const char* role, std::string_view text) {
    messages.push_back({{"role", role}, {"content", text}});
  };
  if (pair.instruction) {
    add("system", *pair.instruction);
    variables["instruction"] = *pair.instruction;
  }
  add("query", pair.query);
  add("document", pair.document);
  variables["messages"] = std::move(messages);
  try {
    return template_.render(variables);
  } catch (const Error& error) {
    reject("query", "the chat template cannot render this pair: {}", error.what());
  }
}

std::string ChatTemplate::render_text(const std::vector<Message>& messages, const Conversation& conversation) const {
  try {
    Json variables = *variables_;
    if (!conversation.template_arguments.empty()) {
      add_arguments(variables, parse_json(conversation.template_arguments, "chat_template_kwargs"));
    }
    // DeepSeek's and Granite's name for it.
    if (const Json thinks = variables.value("enable_thinking", Json()); !thinks.is_null())
      variables.emplace("thinking", Json(thinks));
    // An ordered object copies its values when it grows, so the keys go in before the large values.
    for (const char* key : {"messages", "tools"}) variables[key] = nullptr;
    variables["add_generation_prompt"] = conversation.ending == Ending::new_turn;
    variables["messages"] = as_json(messages);
    respell_calls(variables["messages"], call_form_);
    variables["tools"] = as_json(conversation.tools);
    return (tool_template_ && !conversation.tools.empty() ? *tool_template_ : template_).render(variables);
  } catch (const BadRequest&) {
    throw;
  } catch (const Error& error) {
    reject("messages", "the chat template cannot render these messages: {}", error.what());
  }
}

bool ChatTemplate::shows_system_message_after(std::vector<Message> history) const {
  history.push_back({Role::system, std::string(kPlaceholder)});
  history.push_back({Role::user, "Hello."});
  return shows_placeholder(history, {});
}

bool ChatTemplate::shows_tools() const {
  return shows_placeholder({{Role::user, "Hello."}}, {.tools = {probing_tool(kPlaceholder)}});
}

bool ChatTemplate::shows_calls() const {
  constexpr const char* kId = "call00000";
  const ToolCall call{kId, "find", sluice::format(R"({{"text": "{}"}})", kPlaceholder)};
  return shows_placeholder({{Role::user, "Hello."},
                            {.role = Role::assistant, .calls = {call}},
                            {.role = Role::tool, .content = "Found.", .call_id = kId, .name = call.name}},
                           {.tools = {probing_tool(call.name)}});
}

bool ChatTemplate::shows_placeholder(const std::vector<Message>& messages, const Conversation& settings) const {
  try {
    return render_text(messages, settings).find(kPlaceholder) != std::string::npos;
  } catch (const BadRequest&) {
    return false;
  }
}

// What opens a reply but is missing once that reply is history, such as an opening think tag.
std::string ChatTemplate::transient_ending(const char* template_arguments) const {
  const Conversation settings{.template_arguments = template_arguments};
  const Message question{Role::user, "Hello."};
  try {
    const std::string now = render_text({question}, settings);
    const std::string later = render_text({question, {Role::assistant, "Hello."}, question}, settings);
    return {std::ranges::mismatch(now, later).in1, now.end()};
  } catch (const BadRequest&) {
    return "";
  }
}

}  // namespace sluice::chat
