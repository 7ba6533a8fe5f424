#include "server/request_parts.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/format.h"
#include "server/output_format.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxStops = 128;  // strings; and as many tokens, and bad words
constexpr size_t kMaxStopBytes = 1024;

void check_size(const Field& field, size_t most) {
  if (field.size() > most) field.reject(sluice::format("has {} entries, and the limit is {}", field.size(), most));
}

SamplingParams read_sampling(const Field& body, const SamplingParams& defaults) {
  SamplingParams sampling{.repetition_penalty = body["repetition_penalty"].number_or(defaults.repetition_penalty),
                          .frequency_penalty = body["frequency_penalty"].number_or(0),
                          .presence_penalty = body["presence_penalty"].number_or(0),
                          .temperature = body["temperature"].number_or(defaults.temperature),
                          .min_p = body["min_p"].number_or(defaults.min_p),
                          .top_k = std::max(body["top_k"].int_or(defaults.top_k, -1), 0),
                          .top_p = body["top_p"].number_or(defaults.top_p)};
  // Dividing by less could overflow the logits, and the sample would be the greedy one anyway.
  if (sampling.temperature > 0 && sampling.temperature < 1e-5F) sampling.temperature = 0;
  return sampling;
}

std::vector<LogitBias> read_biases(const Field& field) {
  check_size(field, kMaxLogitBiases);
  std::vector<LogitBias> biases;
  field.each_member([&](const std::string& key, const Field& bias) {
    Token token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size()) field.reject("must have token ids as its keys");
    biases.push_back({.token = token, .bias = std::clamp(bias.number(), -100.0F, 100.0F)});
  });
  return biases;
}

// Chat completions put a thing's members under a key named after its type, and Responses do not.
Field unwrapped(const Field& field, std::string_view type) { return field[type] ? field[type] : field; }

std::string read_chosen_name(const Field& tool) {
  if (const Field type = tool["type"]) type.one_of({"function", "custom"});
  return unwrapped(tool, "function")["name"].string();
}

std::string read_image_url(const Field& part) {
  part.refuse_if_set({"file_id"});
  if (!part["type"].is("image")) {
    const Field image = part["image_url"];
    return (image.is_object() ? image["url"] : image).string();
  }
  const Field source = part["source"];
  return source["type"].one_of({"base64", "url"}) == "url" ? source["url"].string()
                                                           : "data:;base64," + source["data"].string();
}

}  // namespace

chat::GenerationOptions read_generation_options(const Field& body, const Context& context) {
  body.refuse_if_set({"use_beam_search", "logits_processors", "logprob_token_ids", "kv_transfer_params", "vllm_xargs"});
  chat::GenerationOptions options{.sampling = read_sampling(body, context.text.defaults().sampling),
                                  .min_tokens = body["min_tokens"].int_or(0, 0),
                                  .biases = read_biases(body["logit_bias"]),
                                  .output = read_output_format(body),
                                  .stop = read_phrases(body["stop"]),
                                  .ignore_eos = body["ignore_eos"].boolean_or(false),
                                  .include_stop = body["include_stop_str_in_output"].boolean_or(false),
                                  .skip_special_tokens = body["skip_special_tokens"].boolean_or(true),
                                  .include_reasoning = body["include_reasoning"].boolean_or(true),
                                  .priority = body["priority"].int_or(0),
                                  .cache_salt = body["cache_salt"].string_or("")};
  if (const Field seed = body["seed"]) options.seed = static_cast<uint64_t>(seed.integer());
  if (const Field tokens = body["stop_token_ids"]) {
    check_size(tokens, kMaxStops);
    options.stop_tokens = tokens.tokens();
  }
  if (const int budget = body["thinking_token_budget"].int_or(-1, -1); budget >= 0) options.thinking_budget = budget;
  if (const Field tokens = body["allowed_token_ids"]) {
    options.allowed_tokens = tokens.tokens();
    if (tokens.size() == 0) tokens.reject("must not be empty");
  }
  options.bad_words = read_phrases(body["bad_words"]);
  return options;
}

std::optional<int> read_max_tokens(const Field& field, int least) {
  if (!field) return std::nullopt;
  return static_cast<int>(std::min<int64_t>(field.integer(least), std::numeric_limits<int>::max()));
}

std::vector<std::string> read_phrases(const Field& field) {
  check_size(field, kMaxStops);
  std::vector<std::string> stops;
  const auto read = [&](const Field& stop) {
    const std::string& text = stops.emplace_back(stop.string());
    if (text.empty() || text.size() > kMaxStopBytes)
      stop.reject(sluice::format("must have 1 to {} bytes", kMaxStopBytes));
  };
  if (field.is_string()) {
    read(field);
  } else {
    field.each(read);
  }
  return stops;
}

void read_content(const Field& content, chat::Message& message, const Context& context) {
  if (content.is_string()) return read_part(content, message, context);
  content.each([&](const Field& part) { read_part(part, message, context); });
}

void read_part(const Field& part, chat::Message& message, const Context& context) {
  const std::string type =
      part.is_string()
          ? ""
          : part["type"].one_of({"text", "input_text", "output_text", "refusal", "image_url", "input_image", "image"});
  if (type.find("image") != std::string::npos) {
    if (!context.takes_images) {
      part.reject("is an image, which needs a model with a vision tower, and a server without --language-model-only");
    }
    message.images.push_back({message.content.size(), {read_image_url(part), part.path()}});
    return;
  }
  const std::string& text = (type.empty() ? part : part[type == "refusal" ? "refusal" : "text"]).string();
  if (!message.images.empty() && message.images.back().offset == message.content.size()) {
    message.content += text;
  } else {
    append_part(message.content, text);
  }
}

void append_part(std::string& text, const std::string& part) {
  if (!text.empty() && !part.empty()) text += '\n';
  text += part;
}

chat::Role read_role(const Field& role) {
  const std::string& name = role.one_of({"system", "developer", "user", "assistant", "tool"});
  if (name == "user") return chat::Role::user;
  if (name == "assistant") return chat::Role::assistant;
  return name == "tool" ? chat::Role::tool : chat::Role::system;
}

chat::Tool read_tool(const Field& tool, std::string_view schema_key) {
  chat::Tool result{.name = tool["name"].string(),
                    .parameters = tool[schema_key].object_text(),
                    .strict = tool["strict"].boolean_or(false)};
  if (result.name.empty()) tool["name"].reject("must not be empty");
  if (const Field description = tool["description"]) result.description = description.string();
  return result;
}

std::string read_arguments(const Field& arguments) {
  const Field value =
      arguments.is_string() && arguments.is_set() ? Field::parse(arguments.string(), arguments.path()) : arguments;
  if (!value.is_set()) return "{}";
  // Some templates show the text as it is, and the model's own spelling is the one that the prefix cache has.
  return value.is_object() && arguments.is_string() ? arguments.string() : value.object_text();
}

chat::ToolChoice read_tool_choice(const Field& body) {
  const Field field = body["tool_choice"];
  chat::ToolChoice choice{.use =
                              body["parallel_tool_calls"].boolean_or(true) ? chat::ToolUse::many : chat::ToolUse::one};
  if (!field) return choice;
  if (field.is_string()) {
    choice.required = field.one_of({"auto", "none", "required"}) == "required";
    if (field.is("none")) choice.use = chat::ToolUse::none;
  } else if (field["type"].is("allowed_tools")) {
    const Field allowed = unwrapped(field, "allowed_tools");
    choice.required = allowed["mode"].one_of({"auto", "required"}) == "required";
    choice.names.emplace();
    allowed["tools"].each([&](const Field& tool) { choice.names->push_back(read_chosen_name(tool)); });
  } else {
    choice = {.use = chat::ToolUse::one, .required = true, .names = {{read_chosen_name(field)}}};
  }
  return choice;
}

std::string read_template_arguments(const Field& body, const Field& effort, std::optional<bool> thinking) {
  const Field given = body["chat_template_kwargs"];
  JsonText arguments = given ? JsonText::verbatim(given.object_text()) : object();
  const auto imply = [&](std::string_view key, const JsonText& value) {
    if (!given[key]) arguments.add(key, value);
  };
  if (effort) {
    imply("reasoning_effort", effort.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"}));
    thinking = thinking.value_or(!effort.is("none"));
  }
  if (thinking) imply("enable_thinking", *thinking);
  if (const Field documents = body["documents"]) imply("documents", JsonText::verbatim(documents.text()));
  return arguments.text();
}

chat::PromptOptions read_prompt_options(const Field& body, const Context& context) {
  chat::PromptOptions options;
  if (const Field special = body["add_special_tokens"]) options.add_special_tokens = special.boolean_or(false);
  if (!body["truncate_prompt_tokens"]) options.context = context.max_model_len;
  return options;
}

EncodeOptions read_truncation(const Field& body, int fitting, int most, bool left) {
  EncodeOptions options;
  if (const Field limit = body["truncate_prompt_tokens"]) {
    const int kept = limit.int_or(0, -1, most);
    if (kept == 0) limit.reject("must be positive, or -1 for all that fits");
    options.max_tokens = kept == -1 ? fitting : kept;
  }
  const Field side = body["truncation_side"];
  options.truncate_left = side ? side.one_of({"left", "right"}) == "left" : left;
  return options;
}

chat::Prompt cut(chat::Prompt prompt, const EncodeOptions& options) {
  std::vector<Token>& tokens = prompt.tokens;
  const auto surplus = std::max<std::ptrdiff_t>(std::ssize(tokens) - options.max_tokens.value_or(INT32_MAX), 0);
  const auto first = options.truncate_left ? tokens.begin() : tokens.end() - surplus;
  tokens.erase(first, first + surplus);
  return prompt;
}

chat::Prompt truncate(chat::Prompt prompt, const Field& body, const Context& context) {
  const Field limit = body["truncate_prompt_tokens"];
  if (!limit) return prompt;
  if (!prompt.links.empty()) limit.reject("cannot be combined with images");
  return cut(std::move(prompt), read_truncation(body, context.max_model_len - 1, INT32_MAX, /*left=*/true));
}

}  // namespace sluice::server
