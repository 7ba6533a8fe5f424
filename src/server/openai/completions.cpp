// POST /v1/completions
#include <algorithm>
#include <utility>

#include "base/format.h"
#include "server/openai/choices_writer.h"
#include "server/request_parts.h"

namespace sluice::server {
namespace {

constexpr int kDefaultMaxTokens = 16;

class CompletionWriter final : public ChoicesWriter {
 public:
  // `echoes` has each prompt's text, or is empty.
  CompletionWriter(const Field& body, const Context& context, std::vector<std::string> echoes)
      : ChoicesWriter(body, context, {.id_prefix = "cmpl-", .whole = "text_completion", .chunk = "text_completion"}),
        echoes_(std::move(echoes)) {}

 private:
  void write_choice(const chat::Generation& generation, const chat::Event& event, Progress& progress,
                    JsonText& choice) const override {
    const chat::GenerationOptions& options = generation.options();
    std::string text = event.joined(chat::Piece::Kind::text);
    std::span<const Token> echoed;
    if (!progress.started && !echoes_.empty()) {
      text.insert(0, echoes_[event.choice / options.n]);
      echoed = generation.prompt_of(event.choice);
    }
    choice.add("text", text);
    choice.add("logprobs",
               options.top_logprobs == kNoLogprobs
                   ? nullptr
                   : logprobs().for_completion(echoed, event.prompt_scores, event.tokens, progress.characters));
    if (!progress.started) write_prompt(generation, event, choice);
  }

  std::vector<std::string> echoes_;
};

}  // namespace

Job read_completion(const Field& body, const Context& context) {
  body.refuse_if_set({"suffix", "prompt_embeds"});
  const bool echo = body["echo"].boolean_or(false);
  Job job{.options = read_choices_options(body, context)};
  chat::GenerationOptions& options = job.options;
  if (options.thinking_budget) body["thinking_token_budget"].reject("needs a chat");
  options.max_tokens = read_max_tokens(body["max_tokens"], echo ? 0 : 1).value_or(kDefaultMaxTokens);
  options.top_logprobs = body["logprobs"].int_or(kNoLogprobs, 0, kMaxTopLogprobs);
  if (echo) options.prompt_top_logprobs = std::max(options.prompt_top_logprobs, options.top_logprobs);

  const chat::TextModel& text = context.text;
  const chat::PromptOptions prompt_options = read_prompt_options(body, context);
  std::vector<std::string> echoes;
  const auto read_prompt = [&](const Field& field) {
    chat::Prompt whole =
        field.is_string() ? text.prompt(field.string(), prompt_options) : chat::Prompt{.tokens = field.tokens()};
    const size_t length = whole.tokens.size();
    const chat::Prompt& prompt = job.prompts.emplace_back(truncate(std::move(whole), body, context));
    if (!echo) return;
    if (field.is_string() && prompt.tokens.size() == length) {
      echoes.push_back(field.string());
    } else {
      echoes.push_back(text.has_tokenizer() ? text.tokenizer().decode(prompt.tokens, false) : "");
    }
  };

  const Field prompts = body["prompt"];
  if (prompts.is_string() || prompts.is_array_of_numbers()) {
    read_prompt(prompts);
  } else {
    if (prompts.size() == 0 || prompts.size() > chat::kMaxChoices) {
      prompts.reject(sluice::format("must be a text, token ids, or 1 to {} of either", chat::kMaxChoices));
    }
    prompts.each(read_prompt);
  }
  job.writer = std::make_unique<CompletionWriter>(body, context, std::move(echoes));
  return job;
}

}  // namespace sluice::server
