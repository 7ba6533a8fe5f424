#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/conversation.h"
#include "engine/request.h"
#include "text/tokenizer.h"

namespace sluice::chat {

class ChatTemplate;
struct ChatTemplateOptions;
struct ReasoningSyntax;
struct ReplyFormat;

// Named after vLLM's flags.
struct TextOptions {
  bool skip_tokenizer_init = false;          // prompts must then be token ids, and replies have no text
  std::filesystem::path tokenizer;           // the folder of the tokenizer and template; empty: the model's
  std::string chat_template;                 // a file or the template itself; empty: the model's
  std::string default_chat_template_kwargs;  // a JSON object, or empty
  std::string generation_config = "auto";    // "auto": the model's; "vllm": neutral defaults; or a folder
  std::string override_generation_config;    // a JSON object, or empty
  std::string reasoning_parser;              // empty: what the template shows; "none": reasoning stays in the text
  std::string tool_call_parser;              // empty: what the template shows
  std::string reasoning_config;              // a JSON object, or empty
  bool trust_request_chat_template = false;
};

struct Prompt {
  std::vector<Token> tokens;
  std::shared_ptr<const ReplyFormat> format;  // how to find reasoning and calls in the reply; null for plain text
  int transient_tokens = 0;                   // the last ones, which the next turn's prompt will not repeat
  std::vector<uint8_t> types;                 // of a pair's tokens
  std::vector<image::Link> links;  // of images that have one token each, until Images::place gives them theirs
  std::vector<PlacedImage> images;
};

struct PromptOptions {
  std::optional<bool> add_special_tokens;  // unset: to plain text, but not to a conversation
  std::optional<int> context;              // text far longer than this is refused before all of it is tokenized
};

// For an embedder or a reranker.
struct InputOptions {
  const char* field = "input";
  EncodeOptions encoding;
  int context = 0;
};

// Throws BadRequest in the words by which clients decide to shorten a conversation: OpenAI's, then Anthropic's.
// `request` says what was asked for, and `room` is the number of input tokens that would fit.
[[noreturn]] void refuse_long_prompt(const char* field, int context, std::string_view request, int64_t tokens,
                                     int room);

// What generation_config.json asks for.
struct GenerationDefaults {
  SamplingParams sampling;
  std::optional<int> max_tokens;
  std::optional<int> token_limit;  // the same if a flag gave it; no request may then ask for more
};

// The text side of a model's folder or GGUF file: tokenizer, chat template and generation defaults. Safe to share
// between threads.
class TextModel {
 public:
  explicit TextModel(const std::filesystem::path& model, const TextOptions& options = {});
  ~TextModel();

  // Both throw BadRequest, also when the tokenizer or the template is absent.
  Prompt prompt(std::string_view text, const PromptOptions& options = {}) const;
  Prompt prompt(const Conversation& conversation, const PromptOptions& options = {}) const;

  // A text or a pair that fits the context. Both throw BadRequest.
  Prompt input(std::string_view text, const InputOptions& options) const;
  Prompt input(Pair pair, const InputOptions& options) const;

  // What an embedder wants before each kind of text, such as "query", and under "" before any other.
  const std::map<std::string, std::string>& prefixes() const { return prefixes_; }

  bool has_tokenizer() const { return tokenizer_.has_value(); }

  // Throws BadRequest about `field`, which is what needed the tokenizer, if there is none.
  const Tokenizer& tokenizer(std::string_view field = {}) const;

  const GenerationDefaults& defaults() const { return defaults_; }

  // The tokenizer's, which config.json does not always list.
  std::optional<Token> eos_token() const { return eos_token_; }

  // What a model is made to write when its thinking budget is spent.
  std::string_view reasoning_ending(const ReasoningSyntax& syntax) const;

  // tokenizer_config.json, with the special tokens as strings and the template that is in use.
  const std::string& tokenizer_info() const { return tokenizer_info_; }

 private:
  GenerationDefaults defaults_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Token> eos_token_;
  std::string tokenizer_info_ = "{}";
  std::unique_ptr<const ChatTemplate> template_;
  std::unique_ptr<const ChatTemplateOptions> for_requests_;  // null unless their templates are trusted
  std::string reasoning_ending_;
  std::map<std::string, std::string> prefixes_;
};

}  // namespace sluice::chat
