#include "chat/text_model.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "chat/chat_template.h"
#include "chat/text_settings.h"
#include "checkpoint/model_files.h"
#include "text/utf8.h"

namespace sluice::chat {
namespace {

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

// The text is to blame for a failure, such as a run of spaces too long for the tokenizer's pattern.
std::vector<Token> encode(const Tokenizer& tokenizer, std::string_view text, bool add_special_tokens,
                          const char* field) {
  try {
    return tokenizer.encode(text, add_special_tokens);
  } catch (const Error& error) {
    reject(field, "{}: {}", field, error.what());
  }
}

struct Head {
  std::string_view text;
  int64_t sure_tokens = 0;  // with which the whole text starts too
};

// Tokenizes ever longer heads of `text`, from `least_bytes` up to half of it, until one has more than `tokens`.
std::optional<Head> head_longer_than(const Tokenizer& tokenizer, std::string_view text, int64_t tokens,
                                     size_t least_bytes, const char* field) {
  constexpr int64_t kAtTheCut = 256;  // tokens that may differ from those of the whole text
  for (size_t bytes = std::max<size_t>(8 * tokens, least_bytes); 2 * bytes < text.size(); bytes *= 2) {
    const std::string_view head = text.substr(0, utf8::valid_prefix(text.substr(0, bytes)));
    const int64_t sure = std::ssize(encode(tokenizer, head, false, field)) - kAtTheCut;
    if (sure > tokens) return Head{head, sure};
  }
  return std::nullopt;
}

// A text that is only somewhat too long is tokenized whole, so that its refusal has the true count.
void refuse_if_far_too_long(const Tokenizer& tokenizer, std::string_view text, std::optional<int> context,
                            const char* field) {
  const auto head = context ? head_longer_than(tokenizer, text, *context, 32 << 10, field) : std::nullopt;
  if (!head) return;
  refuse_long_prompt(field, *context,
                     sluice::format("your prompt contains at least {} input tokens", head->sure_tokens),
                     head->sure_tokens, *context);
}

// As much of a document as truncation could keep. Beside a long query it stays whole, since the cut then depends on
// which of the two is longer.
std::string_view useful_part(const Tokenizer& tokenizer, std::string_view document, std::string_view query,
                             const InputOptions& options) {
  const std::optional<int> kept = options.encoding.max_tokens;
  if (!kept || options.encoding.truncate_left || std::ssize(query) > *kept) return document;
  return head_longer_than(tokenizer, document, *kept, 4 << 10, options.field).value_or(Head{document}).text;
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
  const Tokenizer& encoder = tokenizer(options.field);
  return encode_input(encoder, useful_part(encoder, text, {}, options), std::nullopt, options);
}

// A template's last words ask for the verdict, so it is the document that is cut.
Prompt TextModel::input(Pair pair, const InputOptions& options) const {
  const Tokenizer& encoder = tokenizer(options.field);
  pair.document = useful_part(encoder, pair.document, pair.query, options);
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
