#include "server/request_parts.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/format.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxStops = 64;  // strings; and as many tokens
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

}  // namespace

chat::GenerationOptions read_generation_options(const Field& body, const Context& context) {
  body.refuse_if_set({"structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
                      "structural_tag", "use_beam_search", "allowed_token_ids", "bad_words", "logits_processors",
                      "repetition_detection", "logprob_token_ids", "kv_transfer_params", "vllm_xargs",
                      "return_prompt_text"});
  if (const Field budget = body["thinking_token_budget"]; budget.int_or(-1) != -1) budget.reject("is not supported");
  check_output_format(body["response_format"]);

  chat::GenerationOptions options{.sampling = read_sampling(body, context.text.defaults().sampling),
                                  .min_tokens = body["min_tokens"].int_or(0, 0),
                                  .biases = read_biases(body["logit_bias"]),
                                  .stop = read_stop(body["stop"]),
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
  return options;
}

std::optional<int> read_max_tokens(const Field& field, int least) {
  if (!field) return std::nullopt;
  return static_cast<int>(std::min<int64_t>(field.integer(least), std::numeric_limits<int>::max()));
}

std::vector<std::string> read_stop(const Field& field) {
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

void check_output_format(const Field& format) {
  if (format) format["type"].one_of({"text"});
}

std::string read_content(const Field& content) {
  if (content.is_string()) return content.string();
  std::string text;
  content.each([&](const Field& part) {
    if (part.is_string()) return append_part(text, part.string());
    const bool refusal = part["type"].one_of({"text", "input_text", "output_text", "refusal"}) == "refusal";
    append_part(text, part[refusal ? "refusal" : "text"].string());
  });
  return text;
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

chat::Tool read_tool(const Field& tool, std::string_view schema_key, const Context& context) {
  if (tool["strict"].is_set()) {
    context.notices.log_once("A tool's `strict` is not enforced: the model's arguments may break the schema");
  }
  chat::Tool result{.name = tool["name"].string(), .parameters = tool[schema_key].object_text()};
  if (result.name.empty()) tool["name"].reject("must not be empty");
  if (const Field description = tool["description"]) result.description = description.string();
  return result;
}

std::string read_arguments(const Field& arguments) {
  const Field value =
      arguments.is_string() && arguments.is_set() ? Field::parse(arguments.string(), arguments.path()) : arguments;
  return value.is_set() ? value.object_text() : "{}";
}

chat::ToolUse read_tool_use(const Field& body) {
  const Field choice = body["tool_choice"];
  if (choice.is("none")) return chat::ToolUse::none;
  if (choice && !choice.is("auto")) choice.reject("can be 'auto' or 'none'. Forcing a call is not supported.");
  return body["parallel_tool_calls"].boolean_or(true) ? chat::ToolUse::many : chat::ToolUse::one;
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

chat::Prompt truncate(chat::Prompt prompt, const Field& body, const Context& context) {
  const Field limit = body["truncate_prompt_tokens"];
  if (!limit) return prompt;
  int kept = limit.int_or(0, -1);
  if (kept == 0) limit.reject("must be positive, or -1 for all that fits");
  if (kept == -1) kept = context.max_model_len - 1;
  const Field side = body["truncation_side"];
  const bool cut_end = side && side.one_of({"left", "right"}) == "right";

  std::vector<Token>& tokens = prompt.tokens;
  const auto surplus = std::max<std::ptrdiff_t>(std::ssize(tokens) - kept, 0);
  const auto first = cut_end ? tokens.end() - surplus : tokens.begin();
  tokens.erase(first, first + surplus);
  return prompt;
}

}  // namespace sluice::server
