#include "chat/text_settings.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"

namespace sluice::chat {
namespace {

Json parse_object(const std::string& text, const std::string& what) {
  Json json = parse_json(text, what);
  if (!json.is_object()) fail("{} must be a JSON object", what);
  return json;
}

Json parse_flag(const std::string& text, const std::string& flag) {
  return parse_object(text.empty() ? "{}" : text, flag);
}

Json read_object(const ModelFiles& files, std::string_view name) {
  return parse_object(files.read(name), files.label(name));
}

// The model's template called `name`, or empty. As in transformers, a file wins over the tokenizer's config.
std::string find_template(const ModelFiles& files, const Json& config, const std::string& name) {
  const bool is_default = name == "default";
  const std::string file = is_default ? "chat_template.jinja" : "additional_chat_templates/" + name + ".jinja";
  if (files.has(file)) return files.read(file);
  for (const Json& source : {config, read_object_if_present(files, "chat_template.json")}) {
    const Json templates = source.value("chat_template", Json());
    if (templates.is_string()) return is_default ? templates.get<std::string>() : "";
    for (const Json& entry : templates) {
      if (entry.is_object() && entry.value("name", "") == name) return entry.value("template", "");
    }
  }
  return "";
}

}  // namespace

Json read_object_if_present(const ModelFiles& files, std::string_view name) {
  return files.has(name) ? read_object(files, name) : Json::object();
}

// The keys that vLLM takes from generation_config.json. Like vLLM, this does not read do_sample.
GenerationDefaults read_defaults(const ModelFiles& files, const TextOptions& options) {
  constexpr const char* kFile = "generation_config.json";
  Json config = Json::object();
  if (options.generation_config == "auto") {
    config = read_object_if_present(files, kFile);
  } else if (options.generation_config != "vllm") {
    config = read_object(ModelFiles(options.generation_config), kFile);
  }
  const Json overrides = parse_flag(options.override_generation_config, "--override-generation-config");
  config.update(overrides);

  std::vector<std::string> known;
  const auto read = [&]<typename T>(const char* key, T& value, double low, double high) {
    known.emplace_back(key);
    const Json given = config.value(key, Json());
    if (given.is_null()) return;
    if (!given.is_number() || given.get<double>() < low || given.get<double>() > high) {
      fail("the generation config's {} must be a number from {} to {}, not {}", key, low, high, to_text(given));
    }
    value = given.get<T>();
  };
  constexpr double kLargest = std::numeric_limits<int>::max();
  GenerationDefaults defaults;
  int max_tokens = 0;
  read("temperature", defaults.sampling.temperature, 0, kLargest);
  read("top_k", defaults.sampling.top_k, -1, kLargest);
  read("top_p", defaults.sampling.top_p, 0, 1);
  read("min_p", defaults.sampling.min_p, 0, 1);
  read("repetition_penalty", defaults.sampling.repetition_penalty, 0, kLargest);
  read("max_new_tokens", max_tokens, 1, kLargest);
  if (defaults.sampling.top_p == 0 || defaults.sampling.repetition_penalty == 0) {
    fail("the generation config's top_p and repetition_penalty must be above 0");
  }
  defaults.sampling.top_k = std::max(defaults.sampling.top_k, 0);
  if (max_tokens > 0) defaults.max_tokens = max_tokens;
  if (options.generation_config != "auto" || overrides.contains("max_new_tokens"))
    defaults.token_limit = defaults.max_tokens;

  for (const auto& entry : overrides.items()) {
    if (std::ranges::count(known, entry.key()) > 0) continue;
    fail("--override-generation-config cannot set '{}'. It takes: {}", entry.key(), join(known, ", "));
  }
  return defaults;
}

Json read_special_tokens(const ModelFiles& files, const Json& config) {
  Json tokens = Json::object();
  for (const Json& source : {read_object_if_present(files, "special_tokens_map.json"),
                             config.value("extra_special_tokens", Json()), config}) {
    for (const auto& entry : source.items()) {
      if (!entry.key().ends_with("_token")) continue;
      const Json text = entry.value().is_object() ? entry.value().value("content", Json()) : entry.value();
      if (text.is_string()) tokens[entry.key()] = text;
    }
  }
  return tokens;
}

ChatTemplateOptions template_options(const ModelFiles& files, const Json& config, Json variables,
                                     const TextOptions& options) {
  variables.update(parse_flag(options.default_chat_template_kwargs, "--default-chat-template-kwargs"));
  ChatTemplateOptions settings{.source = options.chat_template,
                               .variables = to_text(variables),
                               .reasoning_parser = options.reasoning_parser,
                               .tool_call_parser = options.tool_call_parser};
  if (settings.source.empty()) {
    settings.source = find_template(files, config, "default");
    settings.tool_source = find_template(files, config, "tool_use");
  } else if (settings.source.find('{') == std::string::npos) {
    settings.source = read_text(options.chat_template);
    if (settings.source.empty()) fail("--chat-template {} is an empty file", options.chat_template);
  }
  return settings;
}

// vLLM needs both strings. Here the tags are known, and only words before the closing one are news.
std::string read_reasoning_ending(const std::string& flag, const ReasoningSyntax* syntax) {
  const Json config = parse_flag(flag, "--reasoning-config");
  std::string ending;
  for (const auto& entry : config.items()) {
    const std::string text = entry.value().is_string() ? entry.value().get<std::string>() : "";
    if (syntax && entry.key() == "reasoning_end_str" && text.ends_with(syntax->close)) {
      ending = text;
    } else if (!syntax || entry.key() != "reasoning_start_str" || text != syntax->open) {
      fail(
          "--reasoning-config's {} does not fit the model. It takes the reasoning parser's opening tag as "
          "reasoning_start_str, and text that ends with its closing tag as reasoning_end_str.",
          entry.key());
    }
  }
  return ending;
}

std::map<std::string, std::string> read_prefixes(const ModelFiles& files) {
  const Json config = read_object_if_present(files, "config_sentence_transformers.json");
  const Json prompts = config.value("prompts", Json());
  std::map<std::string, std::string> prefixes;
  for (const auto& entry : prompts.items()) {
    if (!entry.value().is_string() || entry.value().get<std::string>().empty()) continue;
    prefixes[entry.key()] = entry.value();
    if (config.value("default_prompt_name", Json()) == entry.key()) prefixes[""] = entry.value();
  }
  return prefixes;
}

}  // namespace sluice::chat
