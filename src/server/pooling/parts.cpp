#include "server/pooling/parts.h"

#include "base/error.h"
#include "server/request_parts.h"

namespace sluice::server {

void require_embedder(const Context& context) {
  if (!context.pooling->labels.empty())
    reject("model", "this model scores, and gives no embeddings. Use /rerank, /score or /classify");
}

void require_classifier(const Context& context) {
  if (context.pooling->labels.empty()) reject("model", "this model embeds, and has no classes. Use /v1/embeddings");
}

chat::VectorOptions read_vector_options(const Field& body) {
  chat::VectorOptions options{.priority = body["priority"].int_or(0), .cache_salt = body["cache_salt"].string_or("")};
  for (const char* key : {"normalize", "activation", "use_activation"}) {  // vLLM's names, the oldest first
    if (const Field field = body[key]) options.activated = field.boolean_or(true);
  }
  return options;
}

chat::InputOptions read_input_options(const Field& body, const Context& context, const char* field) {
  const int fitting = context.max_model_len;
  chat::InputOptions options{field, read_truncation(body, fitting, fitting, /*left=*/false), fitting};
  options.encoding.add_special_tokens = body["add_special_tokens"].boolean_or(true);
  return options;
}

std::vector<Field> read_items(const Field& field) {
  if (!field) field.reject("is required");
  if (field.is_string() || field.is_object() || field.is_array_of_numbers()) return {field};
  if (field.size() == 0 || field.size() > chat::kMaxChoices) {
    field.reject(sluice::format("must have 1 to {} items", chat::kMaxChoices));
  }
  std::vector<Field> items;
  field.each([&](const Field& item) { items.push_back(item); });
  return items;
}

// Cohere's clients always send a kind, so one for which the checkpoint has no prefix is no mistake.
std::string read_prefix(const Field& body, const Context& context) {
  const std::string kind = body["input_type"].string_or("");
  std::vector<std::string> names{kind};
  if (kind == "search_query") names.emplace_back("query");
  if (kind == "search_document" || kind == "document" || kind == "passage")
    names.insert(names.end(), {"document", "passage"});
  for (const std::string& name : names) {
    if (const auto found = context.text.prefixes().find(name); found != context.text.prefixes().end())
      return found->second;
  }
  return "";
}

std::vector<chat::Prompt> read_inputs(const Field& body, const Context& context) {
  const chat::InputOptions options = read_input_options(body, context, "input");
  if (body["messages"]) {
    chat::Conversation conversation = read_conversation(body, context, {.use = chat::ToolUse::none});
    if (conversation.ending == chat::Ending::new_turn && !body["add_generation_prompt"])
      conversation.ending = chat::Ending::closed;
    return {cut(context.text.prompt(conversation, read_prompt_options(body, context)), options.encoding)};
  }
  const std::string prefix = read_prefix(body, context);
  std::vector<chat::Prompt> inputs;
  for (const Field& item : read_items(body["input"])) {
    inputs.push_back(item.is_string() ? context.text.input(prefix + item.string(), options)
                                      : cut({.tokens = item.tokens()}, options.encoding));
  }
  return inputs;
}

JsonText list_envelope(std::string_view id_prefix, const Context& context) {
  return object({{"id", std::string(id_prefix) + context.request_id},
                 {"object", "list"},
                 {"created", unix_time()},
                 {"model", context.model}});
}

JsonText whole_list(JsonText envelope, const JsonText& data, int64_t tokens) {
  envelope.add("usage", object({{"prompt_tokens", tokens}, {"total_tokens", tokens}, {"completion_tokens", 0}}))
      .add("data", data);
  return envelope;
}

}  // namespace sluice::server
