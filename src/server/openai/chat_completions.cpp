// POST /v1/chat/completions
#include <optional>
#include <utility>

#include "server/openai/choices_writer.h"
#include "server/request_parts.h"

namespace sluice::server {
namespace {

using Kind = chat::Piece::Kind;

chat::Message read_message(const Field& field, const Context& context) {
  field.refuse_if_set({"function_call", "audio"});
  chat::Message message{.role = read_role(field["role"]),
                        .call_id = field["tool_call_id"].string_or(""),
                        .name = field["name"].string_or("")};
  read_content(field["content"], message, context);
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

// The last message, if the reply has the same speaker.
std::string echo_of(const chat::Conversation& conversation) {
  const chat::Message& last = conversation.messages.back();
  return last.role == chat::Role::assistant || conversation.ending != chat::Ending::new_turn ? last.content : "";
}

class ChatWriter final : public ChoicesWriter {
 public:
  ChatWriter(const Field& body, const Context& context, std::string echo)
      : ChoicesWriter(body, context,
                      {.id_prefix = "chatcmpl-", .whole = "chat.completion", .chunk = "chat.completion.chunk"}),
        echo_(std::move(echo)),
        prompt_reader_(body["return_prompt_text"].boolean_or(false) ? &context.text.tokenizer() : nullptr) {}

 private:
  void write_choice(const chat::Generation& generation, const chat::Event& event, Progress& progress,
                    JsonText& choice) const override {
    const std::string text = (progress.started ? "" : echo_) + event.joined(Kind::text);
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
    if (prompt_reader_) reply.add("prompt_text", prompt_reader_->decode(generation.prompt_of(0), false));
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

  std::string echo_;
  const Tokenizer* prompt_reader_;  // null unless the prompt's text is wanted
};

}  // namespace

chat::Conversation read_conversation(const Field& body, const Context& context, chat::ToolChoice choice) {
  body.refuse_if_set({"functions", "function_call"});
  chat::Conversation conversation{.tool_choice = std::move(choice),
                                  .ending = read_ending(body),
                                  .template_arguments = read_template_arguments(body, body["reasoning_effort"]),
                                  .chat_template = body["chat_template"].string_or("")};
  body["messages"].each([&](const Field& message) { conversation.messages.push_back(read_message(message, context)); });
  body["tools"].each([&](const Field& tool) {
    if (const Field type = tool["type"]) type.one_of({"function"});
    conversation.tools.push_back(read_tool(tool["function"], "parameters"));
  });
  return conversation;
}

Job read_chat_completion(const Field& body, const Context& context) {
  body.refuse_if_set({"audio", "web_search_options"});
  body["modalities"].each([](const Field& modality) { modality.one_of({"text"}); });
  Job job{.options = read_choices_options(body, context)};
  job.options.max_tokens = read_max_tokens(first_given({body["max_completion_tokens"], body["max_tokens"]}));

  const Field top = body["top_logprobs"];
  const int alternatives = top.int_or(0, 0, kMaxTopLogprobs);
  if (body["logprobs"].boolean_or(false)) {
    job.options.top_logprobs = alternatives;
  } else if (alternatives > 0) {
    top.reject("needs logprobs to be true");
  }
  const chat::Conversation conversation = read_conversation(body, context, read_tool_choice(body));
  job.prompts.push_back(truncate(context.text.prompt(conversation, read_prompt_options(body, context)), body, context));
  job.writer = std::make_unique<ChatWriter>(body, context, body["echo"].boolean_or(false) ? echo_of(conversation) : "");
  return job;
}

}  // namespace sluice::server
