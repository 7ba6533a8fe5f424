// POST /v1/messages and /v1/messages/count_tokens
#include <optional>
#include <utility>
#include <variant>

#include "base/error.h"
#include "server/block_writer.h"
#include "server/request_parts.h"

namespace sluice::server {
namespace {

using Kind = chat::Piece::Kind;

// Claude Code starts with a billing block that differs in every request, which would make every prompt differ too.
std::string read_system(const Field& system) {
  if (system.is_string()) return system.string();
  std::string text;
  system.each([&](const Field& block) {
    block["type"].one_of({"text"});
    const std::string& part = block["text"].string();
    if (!part.starts_with("x-anthropic-billing-header:")) append_part(text, part);
  });
  return text;
}

// A tool's result is a block of the user's turn here, and a message of its own in a Conversation.
void read_message(const Field& field, std::vector<chat::Message>& messages, const Context& context) {
  field["role"].one_of({"user", "assistant", "system"});
  chat::Message message{.role = read_role(field["role"])};
  const Field content = field["content"];
  bool has_results = false;
  const auto read_block = [&](const Field& block) {
    const std::string& type =
        block["type"].one_of({"text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"});
    if (type == "text" || type == "image") {
      read_part(block, message, context);
    } else if (type == "thinking") {
      if (!message.reasoning) message.reasoning.emplace();
      append_part(*message.reasoning, block["thinking"].string());
    } else if (type == "tool_use") {
      message.calls.push_back({block["id"].string(), block["name"].string(), read_arguments(block["input"])});
    } else if (type == "tool_result") {
      has_results = true;
      messages.push_back({.role = chat::Role::tool, .call_id = block["tool_use_id"].string()});
      read_content(block["content"], messages.back(), context);
    }
  };
  if (!content || content.is_string()) {
    message.content = content.string();
  } else {
    content.each(read_block);
  }
  if (!has_results || !message.content.empty() || !message.images.empty()) messages.push_back(std::move(message));
}

chat::ToolChoice read_anthropic_choice(const Field& field) {
  const std::string type = field ? field["type"].one_of({"auto", "none", "any", "tool"}) : "auto";
  if (type == "none") return {.use = chat::ToolUse::none};
  if (type == "tool") return {.use = chat::ToolUse::one, .required = true, .names = {{field["name"].string()}}};
  const bool one = field["disable_parallel_tool_use"].boolean_or(false);
  return {.use = one ? chat::ToolUse::one : chat::ToolUse::many, .required = type == "any"};
}

chat::Prompt read_prompt(const Field& body, const Context& context, const chat::PromptOptions& options) {
  std::optional<bool> thinking;
  if (const Field field = body["thinking"]) {
    thinking = field["type"].one_of({"enabled", "adaptive", "disabled"}) != "disabled";
  }
  chat::Conversation conversation{
      .tool_choice = read_anthropic_choice(body["tool_choice"]),
      .template_arguments = read_template_arguments(body, body["output_config"]["effort"], thinking)};

  std::vector<chat::Message>& messages = conversation.messages;
  if (std::string system = read_system(body["system"]); !system.empty()) {
    messages.push_back({chat::Role::system, std::move(system)});
  }
  if (body["messages"].size() == 0) body["messages"].reject("must not be empty");
  body["messages"].each([&](const Field& message) { read_message(message, messages, context); });
  if (messages.back().role == chat::Role::assistant) conversation.ending = chat::Ending::open_turn;

  body["tools"].each([&](const Field& tool) {
    if (const Field type = tool["type"]) type.one_of({"custom"});
    conversation.tools.push_back(read_tool(tool, "input_schema"));
  });
  return context.text.prompt(conversation, options);
}

// The arguments of a call that was cut short are no object.
JsonText input_json(const std::string& arguments) {
  try {
    return JsonText::verbatim(read_arguments(Field::parse(arguments)));
  } catch (const BadRequest&) {
    return object();
  }
}

// Anthropic's three counts of input add up to the prompt.
JsonText usage_json(const chat::Usage& usage, int64_t output) {
  return object({{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
                 {"cache_read_input_tokens", usage.cached_tokens},
                 {"cache_creation_input_tokens", 0},
                 {"output_tokens", output}});
}

class MessageWriter final : public BlockWriter {
 public:
  explicit MessageWriter(const Context& context)
      : envelope_(object({{"id", "msg_" + context.request_id},
                          {"type", "message"},
                          {"role", "assistant"},
                          {"model", context.model}})) {}

 private:
  static void write(std::string& out, std::string_view type, std::initializer_list<JsonMember> members = {}) {
    write_event(out, object(members).add("type", type), type);
  }

  void begin(const chat::Usage& usage, std::string& out) override {
    JsonText message = envelope_;
    message.add("content", array()).add("stop_reason", nullptr).add("stop_sequence", nullptr);
    write(out, "message_start", {{"message", message.add("usage", usage_json(usage, 0))}});
  }

  void open(const Block& block, std::string& out) override {
    write(out, "content_block_start", {{"index", block.index}, {"content_block", block_json(block)}});
  }

  void extend(const Block& block, std::string_view text, std::string& out) override {
    const JsonText delta = block.kind == Kind::text   ? object({{"type", "text_delta"}, {"text", text}})
                           : block.kind == Kind::call ? object({{"type", "input_json_delta"}, {"partial_json", text}})
                                                      : object({{"type", "thinking_delta"}, {"thinking", text}});
    write(out, "content_block_delta", {{"index", block.index}, {"delta", delta}});
  }

  void close(const Block& block, std::string& out) override {
    write(out, "content_block_stop", {{"index", block.index}});
  }

  void end_stream(const chat::Generation& generation, std::string& out) override {
    const chat::Usage& usage = generation.usage();
    write(out, "message_delta",
          {{"delta", with_stop(object())}, {"usage", usage_json(usage, usage.completion_tokens)}});
    write(out, "message_stop");
  }

  void fail_stream(std::string_view reason, std::string& out) override {
    write_event(out, anthropic_error({.message = std::string(reason)}), "error");
  }

  JsonText result(const chat::Usage& usage) const override {
    JsonText content = array();
    for (const Block& block : blocks()) content.push(block_json(block));
    return with_stop(envelope_).add("content", content).add("usage", usage_json(usage, usage.completion_tokens));
  }

  static JsonText block_json(const Block& block) {
    if (block.kind == Kind::text) return object({{"type", "text"}, {"text", block.text}});
    if (block.kind == Kind::reasoning)
      return object({{"type", "thinking"}, {"thinking", block.text}, {"signature", ""}});
    return object(
        {{"type", "tool_use"}, {"id", "toolu_" + block.id}, {"name", block.name}, {"input", input_json(block.text)}});
  }

  JsonText with_stop(JsonText json) const {
    using Reason = chat::Finish::Reason;
    const auto* sequence = std::get_if<std::string>(&finish().matched);
    const char* reason = finish().reason == Reason::length       ? "max_tokens"
                         : finish().reason == Reason::tool_calls ? "tool_use"
                         : sequence                              ? "stop_sequence"
                                                                 : "end_turn";
    return json.add("stop_reason", reason).add("stop_sequence", sequence ? JsonText(*sequence) : JsonText());
  }

  JsonText envelope_;
};

}  // namespace

Job read_anthropic_message(const Field& body, const Context& context) {
  body.refuse_if_set({"mcp_servers", "container"});
  Job job{.options = read_generation_options(body, context), .writer = std::make_unique<MessageWriter>(context)};
  job.options.max_tokens = read_max_tokens(body["max_tokens"]);
  job.options.stop = read_phrases(body["stop_sequences"]);
  if (const Field budget = body["thinking"]["budget_tokens"]) job.options.thinking_budget = budget.int_or(0, 0);
  job.prompts.push_back(read_prompt(body, context, {.context = context.max_model_len}));
  return job;
}

Job count_anthropic_tokens(const Field& body, const Context& context) {
  return {.prompts = {read_prompt(body, context, {})}, .describe = [](const Job& job) {
            return object({{"input_tokens", job.prompts.front().tokens.size()}});
          }};
}

JsonText anthropic_error(const Failure& failure) {
  const auto type = [&] {
    switch (failure.status) {
      case 401: return "authentication_error";
      case 403: return "permission_error";
      case 404: return "not_found_error";
      case 413: return "request_too_large";
      case 429: return "rate_limit_error";
      default: return failure.status < 500 ? "invalid_request_error" : "api_error";
    }
  };
  return object({{"type", "error"}, {"error", object({{"type", type()}, {"message", failure.message}})}});
}

}  // namespace sluice::server
