#include "chat/text_model.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "chat/chat_template.h"
#include "checkpoint/model_files.h"
#include "text/utf8.h"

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

// bos_token, eos_token and the like, which a template gets as variables.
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
  }
  return settings;
}

std::unique_ptr<const ChatTemplate> template_of_request(const std::string& source, const ChatTemplateOptions* trusted) {
  if (!trusted) reject("chat_template", "chat_template needs the server's flag --trust-request-chat-template");
  ChatTemplateOptions settings = *trusted;
  settings.source = source;
  settings.tool_source.clear();
  try {
    return std::make_unique<const ChatTemplate>(settings);
  } catch (const Error& error) {
    reject("chat_template", "chat_template: {}", error.what());
  }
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

// The text is to blame for a failure, such as a run of spaces too long for the tokenizer's pattern.
std::vector<Token> encode(const Tokenizer& tokenizer, std::string_view text, bool add_special_tokens,
                          const char* field) {
  try {
    return tokenizer.encode(text, add_special_tokens);
  } catch (const Error& error) {
    reject(field, "{}: {}", field, error.what());
  }
}

// Tokenizes ever longer heads of a text of more than 16 bytes for each token that fits. A shorter text is tokenized
// whole, so that its refusal has the true count.
void refuse_if_far_too_long(const Tokenizer& tokenizer, std::string_view text, std::optional<int> context,
                            const char* field) {
  constexpr int64_t kAtTheCut = 256;  // tokens that may differ from those of the whole text
  if (!context) return;
  for (size_t bytes = std::max<size_t>(size_t{8} * *context, 32 << 10); 2 * bytes < text.size(); bytes *= 2) {
    const std::string_view head = text.substr(0, utf8::valid_prefix(text.substr(0, bytes)));
    const int64_t least = std::ssize(encode(tokenizer, head, false, field)) - kAtTheCut;
    if (least <= *context) continue;
    refuse_long_prompt(field, *context, sluice::format("your prompt contains at least {} input tokens", least), least,
                       *context);
  }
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

Prompt encode_input(const Tokenizer& tokenizer, std::string_view text, std::optional<std::string_view> second,
                    const InputOptions& options) {
  if (!options.encoding.max_tokens) {
    for (const std::string_view part : {text, second.value_or("")}) {
      refuse_if_far_too_long(tokenizer, part, options.context, options.field);
    }
  }
  try {
    Encoding encoding = tokenizer.encode(text, second, options.encoding);
    return {.tokens = std::move(encoding.tokens), .types = {encoding.types.begin(), encoding.types.end()}};
  } catch (const Error& error) {
    reject(options.field, "{}: {}", options.field, error.what());
  }
}

}  // namespace

void refuse_long_prompt(const char* field, int context, std::string_view request, int64_t tokens, int room) {
  reject(
      field,
      "This model's maximum context length is {} tokens. However, {}. The prompt is too long: {} tokens > {} maximum.",
      context, request, tokens, room);
}

TextModel::TextModel(const std::filesystem::path& model, const TextOptions& options) {
  const ModelFiles files(model);
  defaults_ = read_defaults(files, options);
  if (options.skip_tokenizer_init) return;
  const ModelFiles source = options.tokenizer.empty() ? files : ModelFiles(options.tokenizer);
  if (!source.has("tokenizer.json")) {
    fail(
        "{} has no tokenizer.json. Name a folder that has one with --tokenizer, or serve token ids alone with "
        "--skip-tokenizer-init.",
        source.path().string());
  }
  tokenizer_.emplace(source.read("tokenizer.json"), source.label("tokenizer.json"));
  Json config = read_object_if_present(source, "tokenizer_config.json");
  const Json special_tokens = read_special_tokens(source, config);
  if (special_tokens.contains("eos_token")) eos_token_ = tokenizer_->find(special_tokens.value("eos_token", ""));
  const ChatTemplateOptions settings = template_options(source, config, special_tokens, options);
  if (!settings.source.empty()) template_ = std::make_unique<const ChatTemplate>(settings);
  if (options.trust_request_chat_template) for_requests_ = std::make_unique<const ChatTemplateOptions>(settings);
  reasoning_ending_ = read_reasoning_ending(options.reasoning_config, template_ ? template_->reasoning() : nullptr);
  prefixes_ = read_prefixes(files);
  config.update(special_tokens);
  config["chat_template"] = template_ ? Json(settings.source) : Json();
  tokenizer_info_ = to_text(config);
}

TextModel::~TextModel() = default;

Prompt TextModel::prompt(std::string_view text, const PromptOptions& options) const {
  const Tokenizer& encoder = tokenizer("prompt");
  refuse_if_far_too_long(encoder, text, options.context, "prompt");
  return {.tokens = encode(encoder, text, options.add_special_tokens.value_or(true), "prompt")};
}

Prompt TextModel::prompt(const Conversation& conversation, const PromptOptions& options) const {
  const Tokenizer& encoder = tokenizer("messages");
  const std::string& source = conversation.chat_template;
  const auto own = source.empty() ? nullptr : template_of_request(source, for_requests_.get());
  if (!own && !template_) {
    reject("messages", "this model has no chat template. Supply one with --chat-template, or use plain completions.");
  }
  ChatTemplate::Rendering rendering = (own ? own : template_)->render(conversation);
  refuse_if_far_too_long(encoder, rendering.text, options.context, "messages");
  std::vector<image::Link> links;
  for (const Message& message : conversation.messages) {
    for (const Illustration& image : message.images) links.push_back(image.link);
  }
  return {.tokens = encode(encoder, rendering.text, options.add_special_tokens.value_or(false), "messages"),
          .format = std::make_shared<const ReplyFormat>(std::move(rendering.format)),
          .transient_tokens = static_cast<int>(encoder.encode(rendering.transient, false).size()),
          .links = std::move(links)};
}

Prompt TextModel::input(std::string_view text, const InputOptions& options) const {
  return encode_input(tokenizer(options.field), text, std::nullopt, options);
}

// A template's last words ask for the verdict, so it is the document that is cut.
Prompt TextModel::input(Pair pair, const InputOptions& options) const {
  const Tokenizer& encoder = tokenizer(options.field);
  if (!template_ || !template_->takes_pairs()) {
    if (pair.instruction)
      reject("instruction", "instruction needs a --chat-template with the roles query and document");
    return encode_input(encoder, pair.query, pair.document, options);
  }
  const auto render = [&] { return encode(encoder, template_->render_pair(pair), false, options.field); };
  std::vector<Token> tokens = render();
  const size_t most = options.encoding.max_tokens.value_or(tokens.size());
  for (std::string shorter; tokens.size() > most && !pair.document.empty(); tokens = render()) {
    const std::vector<Token> own = encode(encoder, pair.document, false, options.field);
    const size_t kept = own.size() - std::min(own.size(), tokens.size() - most);
    shorter =
        encoder.decode(options.encoding.truncate_left ? std::span(own).last(kept) : std::span(own).first(kept), false);
    if (shorter.size() >= pair.document.size()) shorter.clear();
    pair.document = shorter;
  }
  return {.tokens = std::move(tokens)};
}

std::string_view TextModel::reasoning_ending(const ReasoningSyntax& syntax) const {
  return reasoning_ending_.ends_with(syntax.close) ? reasoning_ending_ : syntax.close;
}

const Tokenizer& TextModel::tokenizer(std::string_view field) const {
  if (!tokenizer_) {
    reject(std::string(field), "{} needs a tokenizer, which --skip-tokenizer-init left out. Send token ids instead.",
           field.empty() ? "this" : field);
  }
  return *tokenizer_;
}

}  // namespace sluice::chat
