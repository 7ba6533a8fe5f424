// POST /v1/chat/completions, and /tokenize and /detokenize, which take the same messages.
#include <optional>
#include <utility>

#include "base/format.h"
#include "server/openai/choices_writer.h"
#include "server/request_parts.h"

namespace sluice::server {
namespace {

using Kind = chat::Piece::Kind;

chat::Message read_message(const Field& field) {
  field.refuse_if_set({"function_call", "audio"});
  chat::Message message{.role = read_role(field["role"]),
                        .content = read_content(field["content"]),
                        .call_id = field["tool_call_id"].string_or(""),
                        .name = field["name"].string_or("")};
  for (const char* key : {"reasoning_content", "reasoning"}) {
    if (const Field reasoning = field[key]) message.reasoning = reasoning.string();
  }
  field["tool_calls"].each([&](const Field& call) {
    message.calls.push_back({.id = call["id"].string_or(""),
                             .name = call["function"]["name"].string(),
                             .arguments = read_arguments(call["function"]["arguments"])});
  });
  return message;
}

chat::Ending read_ending(const Field& body) {
  const Field open = body["continue_final_message"];
  const bool continues = open.boolean_or(false);
  const bool new_turn = body["add_generation_prompt"].boolean_or(!continues);
  if (continues && new_turn) open.reject("cannot be combined with add_generation_prompt");
  return continues ? chat::Ending::open_turn : new_turn ? chat::Ending::new_turn : chat::Ending::closed;
}

chat::Prompt read_chat_prompt(const Field& body, chat::ToolUse tool_use, const Context& context) {
  body.refuse_if_set({"chat_template", "functions", "function_call"});
  chat::Conversation conversation{.tool_use = tool_use,
                                  .ending = read_ending(body),
                                  .template_arguments = read_template_arguments(body, body["reasoning_effort"])};
  body["messages"].each([&](const Field& message) { conversation.messages.push_back(read_message(message)); });
  body["tools"].each([&](const Field& tool) {
    if (const Field type = tool["type"]) type.one_of({"function"});
    conversation.tools.push_back(read_tool(tool["function"], "parameters", context));
  });
  return context.text.prompt(conversation, body["add_special_tokens"].boolean_or(false));
}

class ChatWriter final : public ChoicesWriter {
 public:
  ChatWriter(const Field& body, const Context& context)
      : ChoicesWriter(body, context,
                      {.id_prefix = "chatcmpl-", .whole = "chat.completion", .chunk = "chat.completion.chunk"}) {}

 private:
  void write_choice(const chat::Generation& generation, const chat::Event& event, Progress& progress,
                    JsonText& choice) const override {
    const std::string text = event.joined(Kind::text);
    const std::string reasoning = event.joined(Kind::reasoning);
    const std::vector<JsonText> calls = write_calls(event.pieces, progress.calls);

    JsonText message = object();
    if (!progress.started) message.add("role", "assistant");
    // Some clients take any content, even an empty one, as the end of the reasoning or of a call.
    if (!text.empty() || (progress.calls == 0 && reasoning.empty() && event.reasoning_tokens == 0)) {
      message.add("content", text);
    } else if (!streamed()) {
      message.add("content", nullptr);
    }
    if (!reasoning.empty() || !streamed()) {
      const JsonText value = reasoning.empty() ? JsonText() : reasoning;
      message.add("reasoning", value).add("reasoning_content", value);
    }
    if (!calls.empty()) message.add("tool_calls", calls);

    const bool scored = generation.options().top_logprobs != kNoLogprobs;
    choice.add(streamed() ? "delta" : "message", message);
    choice.add("logprobs", scored ? logprobs().for_chat(event.tokens) : nullptr);
  }

  void write_opening(const chat::Generation& generation, const chat::Event& event, JsonText& reply) const override {
    write_prompt(generation, event, reply);
  }

  // `count` is the number of calls that have begun.
  std::vector<JsonText> write_calls(const chat::Pieces& pieces, int& count) const {
    std::vector<JsonText> calls;
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (pieces[i].kind != Kind::call && pieces[i].kind != Kind::arguments) continue;
      JsonText call = object(), function = object();
      if (pieces[i].kind == Kind::call) {
        ++count;
        call.add("id", random_id("call_")).add("type", "function");
        function.add("name", pieces[i].text);
        if (i + 1 < pieces.size() && pieces[i + 1].kind == Kind::arguments) ++i;
      }
      function.add("arguments", pieces[i].kind == Kind::arguments ? std::string_view(pieces[i].text) : "");
      if (streamed()) call.add("index", count - 1);
      calls.push_back(call.add("function", function));
    }
    return calls;
  }
};

}  // namespace

Job read_chat_completion(const Field& body, const Context& context) {
  body.refuse_if_set({"echo", "audio", "web_search_options"});
  body["modalities"].each([](const Field& modality) { modality.one_of({"text"}); });
  Job job{.options = read_choices_options(body, context), .writer = std::make_unique<ChatWriter>(body, context)};
  job.options.max_tokens =
      read_max_tokens(body[body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens"]);

  const Field top = body["top_logprobs"];
  const int alternatives = top.int_or(0, 0, kMaxTopLogprobs);
  if (body["logprobs"].boolean_or(false)) {
    job.options.top_logprobs = alternatives;
  } else if (alternatives > 0) {
    top.reject("needs logprobs to be true");
  }
  job.prompts.push_back(truncate(read_chat_prompt(body, read_tool_use(body), context), body, context));
  return job;
}

JsonText tokenize(const Field& body, const Context& context) {
  const chat::Prompt prompt =
      body["messages"] ? read_chat_prompt(body, chat::ToolUse::none, context)
                       : context.text.prompt(body["prompt"].string(), body["add_special_tokens"].boolean_or(true));
  JsonText names;
  if (body["return_token_strs"].boolean_or(false)) {
    names = array();
    for (const Token token : prompt.tokens) names.push(context.text.tokenizer().bytes(token));
  }
  return object({{"count", prompt.tokens.size()},
                 {"max_model_len", context.max_model_len},
                 {"tokens", prompt.tokens},
                 {"token_strs", names}});
}

JsonText detokenize(const Field& body, const Context& context) {
  const Tokenizer& tokenizer = context.text.tokenizer();
  const Field field = body["tokens"];
  const std::vector<Token> tokens = field.tokens();
  for (const Token token : tokens) {
    if (token >= context.vocab_size)
      field.reject(sluice::format("holds {}, which is not one of the model's ids", token));
  }
  return object({{"prompt", tokenizer.decode(tokens, /*skip_special_tokens=*/false)}});
}

}  // namespace sluice::server
