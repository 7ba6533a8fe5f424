// POST /v1/responses. Nothing is stored, so a request brings its whole history.
#include <map>
#include <utility>

#include "base/error.h"
#include "server/block_writer.h"
#include "server/request_parts.h"

namespace sluice::server {
namespace {

using Kind = chat::Piece::Kind;

// How the client knows a tool that the model sees as a plain function.
struct ToolOrigin {
  std::string group;    // its namespace, or empty
  std::string name;     // within that
  bool custom = false;  // it takes free text, which the model writes as the parameter "input"
};

using ToolOrigins = std::map<std::string, ToolOrigin>;

std::string qualified(const std::string& group, const std::string& name) {
  return group.empty() ? name : group + "__" + name;
}

// Codex offers it unasked, and a refusal would leave Codex unable to start.
bool is_web_search(const Field& tool) { return tool["type"].string().starts_with("web_search"); }

void read_tools(const Field& tools, const std::string& group, chat::Conversation& conversation, ToolOrigins& origins,
                Job& job) {
  tools.each([&](const Field& field) {
    if (is_web_search(field)) {
      job.ignored.insert("web_search");
      return;
    }
    const std::string& type = field["type"].one_of({"function", "custom", "namespace"});
    if (type == "namespace") return read_tools(field["tools"], field["name"].string(), conversation, origins, job);

    chat::Tool tool = read_tool(field, "parameters");
    const ToolOrigin origin{.group = group, .name = tool.name, .custom = type == "custom"};
    if (origin.custom) {
      JsonText input = object({{"type", "string"}});
      if (const Field grammar = field["format"]["definition"]) {
        input.add("description", "Text in this grammar:\n" + grammar.string());
        job.ignored.insert("format.definition");
      }
      tool.parameters =
          object({{"type", "object"}, {"properties", object({{"input", input}})}, {"required", array({"input"})}})
              .text();
    }
    tool.name = qualified(group, tool.name);
    origins[tool.name] = origin;
    conversation.tools.push_back(std::move(tool));
  });
}

std::string read_reasoning(const Field& item) {
  std::string text;
  item[item["content"].is_set() ? "content" : "summary"].each(
      [&](const Field& part) { append_part(text, part["text"].string()); });
  return text;
}

// An assistant's reasoning, text and calls are items of their own here, and one message in a Conversation.
void read_item(const Field& item, std::vector<chat::Message>& messages, const Context& context) {
  const auto turn = [&]() -> chat::Message& {
    if (messages.empty() || messages.back().role != chat::Role::assistant) messages.push_back({chat::Role::assistant});
    return messages.back();
  };
  const std::string type = !item["type"]
                               ? "message"
                               : item["type"].one_of({"message", "reasoning", "function_call", "custom_tool_call",
                                                      "function_call_output", "custom_tool_call_output"});
  if (type == "message") {
    const chat::Role role = read_role(item["role"]);
    chat::Message message{role};
    read_content(item["content"], message, context);
    if (role != chat::Role::assistant || !message.images.empty()) {
      messages.push_back(std::move(message));
    } else if (!message.content.empty()) {
      append_part(turn().content, message.content);
    }
  } else if (type == "reasoning") {
    const std::string text = read_reasoning(item);
    if (text.empty()) return;
    std::optional<std::string>& reasoning = turn().reasoning;
    append_part(reasoning ? *reasoning : reasoning.emplace(), text);
  } else if (type.ends_with("_output")) {
    messages.push_back({.role = chat::Role::tool, .call_id = item["call_id"].string()});
    read_content(item["output"], messages.back(), context);
  } else {
    turn().calls.push_back({.id = item["call_id"].string(),
                            .name = qualified(item["namespace"].string_or(""), item["name"].string()),
                            .arguments = type == "function_call" ? read_arguments(item["arguments"])
                                                                 : object({{"input", item["input"].string()}}).text()});
  }
}

// Empty for a call that was cut short.
std::string custom_input(const std::string& arguments) {
  try {
    return Field::parse(arguments)["input"].string();
  } catch (const BadRequest&) {
    return "";
  }
}

JsonText envelope(const Field& body, const Context& context, const chat::GenerationOptions& options) {
  const auto echoed = [&](std::string_view key, const JsonText& fallback = nullptr) {
    return body[key] ? JsonText::verbatim(body[key].text()) : fallback;
  };
  JsonText tools = array();
  body["tools"].each([&](const Field& tool) {
    if (!is_web_search(tool)) tools.push(JsonText::verbatim(tool.text()));
  });
  return object({{"id", "resp_" + context.request_id},
                 {"object", "response"},
                 {"created_at", unix_time()},
                 {"model", context.model},
                 {"instructions", echoed("instructions")},
                 {"metadata", echoed("metadata")},
                 {"tools", tools},
                 {"text", echoed("text")},
                 {"tool_choice", echoed("tool_choice", "auto")},
                 {"parallel_tool_calls", echoed("parallel_tool_calls", true)},
                 {"temperature", options.sampling.temperature},
                 {"top_p", options.sampling.top_p},
                 {"max_output_tokens", options.max_tokens},
                 {"presence_penalty", options.sampling.presence_penalty},
                 {"frequency_penalty", options.sampling.frequency_penalty},
                 {"truncation", "disabled"},
                 {"background", false},
                 {"store", false}});
}

class ResponseWriter final : public BlockWriter {
 public:
  ResponseWriter(JsonText envelope, ToolOrigins origins)
      : envelope_(std::move(envelope)), origins_(std::move(origins)) {}

 private:
  void write(std::string& out, const std::string& type, JsonText event) {
    const std::string name = "response." + type;
    write_event(out, event.add("type", name).add("sequence_number", events_++), name);
  }

  void begin(const chat::Usage&, std::string& out) override {
    const JsonText event = object({{"response", response("in_progress", array())}});
    write(out, "created", event);
    write(out, "in_progress", event);
  }

  void open(const Block& block, std::string& out) override {
    write(out, "output_item.added", object({{"output_index", block.index}, {"item", item(block, false)}}));
    if (block.kind != Kind::call) write(out, "content_part.added", about(block).add("part", part(block)));
  }

  // A custom tool's text is still inside JSON, so it is sent when the call is complete.
  void extend(const Block& block, std::string_view text, std::string& out) override {
    if (!origin(block).custom) write_text(out, block, ".delta", "delta", text);
  }

  void close(const Block& block, std::string& out) override {
    if (block.kind != Kind::call) {
      write_text(out, block, ".done", "text", block.text);
      write(out, "content_part.done", about(block).add("part", part(block)));
    } else if (origin(block).custom) {
      write_text(out, block, ".delta", "delta", custom_input(block.text));
      write_text(out, block, ".done", "input", custom_input(block.text));
    } else {
      write(out, "function_call_arguments.done",
            about(block).add("name", origin(block).name).add("arguments", block.text));
    }
    write(out, "output_item.done", object({{"output_index", block.index}, {"item", item(block, true)}}));
  }

  void end_stream(const chat::Generation& generation, std::string& out) override {
    write(out, status(), object({{"response", result(generation.usage())}}));
  }

  void fail_stream(std::string_view reason, std::string& out) override {
    const JsonText error = object({{"code", "server_error"}, {"message", reason}});
    write(out, "failed", object({{"response", response("failed", array()).add("error", error)}}));
  }

  JsonText result(const chat::Usage& usage) const override {
    JsonText output = array();
    for (const Block& block : blocks()) output.push(item(block, true));
    return response(status(), output)
        .add("incomplete_details", cut_short() ? object({{"reason", "max_output_tokens"}}) : nullptr)
        .add("usage", object({{"input_tokens", usage.prompt_tokens},
                              {"input_tokens_details",
                               object({{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}})},
                              {"output_tokens", usage.completion_tokens},
                              {"output_tokens_details", object({{"reasoning_tokens", usage.reasoning_tokens}})},
                              {"total_tokens", usage.prompt_tokens + usage.completion_tokens}}));
  }

  bool cut_short() const { return finish().reason == chat::Finish::Reason::length; }
  const char* status() const { return cut_short() ? "incomplete" : "completed"; }

  JsonText response(std::string_view status, const JsonText& output) const {
    return JsonText(envelope_).add("status", status).add("output", output);
  }

  ToolOrigin origin(const Block& block) const {
    const auto found = origins_.find(block.name);
    return found == origins_.end() ? ToolOrigin{.name = block.name} : found->second;
  }

  void write_text(std::string& out, const Block& block, const char* suffix, std::string_view key,
                  std::string_view text) {
    JsonText event = about(block).add(key, text);
    if (block.kind == Kind::text) event.add("logprobs", array());
    const std::string type = block.kind != Kind::call ? part_type(block)
                             : origin(block).custom   ? "custom_tool_call_input"
                                                      : "function_call_arguments";
    write(out, type + suffix, std::move(event));
  }

  static std::string item_id(const Block& block) {
    return (block.kind == Kind::text ? "msg_" : block.kind == Kind::call ? "fc_" : "rs_") + block.id;
  }

  static JsonText about(const Block& block) {
    JsonText event = object({{"item_id", item_id(block)}, {"output_index", block.index}});
    if (block.kind != Kind::call) event.add("content_index", 0);
    return event;
  }

  static const char* part_type(const Block& block) {
    return block.kind == Kind::text ? "output_text" : "reasoning_text";
  }

  static JsonText part(const Block& block) {
    JsonText json = object({{"type", part_type(block)}, {"text", block.text}});
    if (block.kind == Kind::text) json.add("annotations", array());
    return json;
  }

  JsonText item(const Block& block, bool closed) const {
    const char* status = !closed ? "in_progress" : block.complete ? "completed" : "incomplete";
    JsonText json = object({{"id", item_id(block)}, {"status", status}});
    if (block.kind != Kind::call) {
      json.add("content", closed ? array({part(block)}) : array());
      return block.kind == Kind::text ? json.add("type", "message").add("role", "assistant")
                                      : json.add("type", "reasoning").add("summary", array());
    }
    const ToolOrigin tool = origin(block);
    json.add("call_id", "call_" + block.id).add("name", tool.name);
    if (!tool.group.empty()) json.add("namespace", tool.group);
    return tool.custom ? json.add("type", "custom_tool_call").add("input", custom_input(block.text))
                       : json.add("type", "function_call").add("arguments", block.text);
  }

  JsonText envelope_;
  ToolOrigins origins_;
  int events_ = 0;
};

}  // namespace

Job read_response(const Field& body, const Context& context) {
  body.refuse_if_set({"previous_response_id", "conversation", "background", "prompt", "max_tool_calls"});
  if (const Field truncation = body["truncation"]) truncation.one_of({"disabled"});
  body["include"].each([](const Field& extra) {
    if (extra.is("message.output_text.logprobs")) extra.reject("is not supported. Chat completions give logprobs.");
  });
  Job job{.options = read_generation_options(body, context)};
  job.options.max_tokens = read_max_tokens(body["max_output_tokens"]);

  chat::Conversation conversation{.tool_choice = read_tool_choice(body),
                                  .template_arguments = read_template_arguments(body, body["reasoning"]["effort"])};
  if (const Field instructions = body["instructions"]; instructions.is_set()) {
    conversation.messages.push_back({chat::Role::system, instructions.string()});
  }
  const Field input = body["input"];
  if (!input.is_set()) input.reject("must not be empty");
  if (input.is_string()) {
    conversation.messages.push_back({chat::Role::user, input.string()});
  } else {
    input.each([&](const Field& item) { read_item(item, conversation.messages, context); });
  }
  ToolOrigins origins;
  read_tools(body["tools"], "", conversation, origins, job);

  job.prompts.push_back(context.text.prompt(conversation, {.context = context.max_model_len}));
  job.writer = std::make_unique<ResponseWriter>(envelope(body, context, job.options), std::move(origins));
  return job;
}

}  // namespace sluice::server
