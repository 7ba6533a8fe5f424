#include "chat/choice_decoder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace sluice::chat {

ChoiceDecoder::ChoiceDecoder(const Tokenizer* tokenizer, const ReplyFormat& format, const GenerationOptions& options)
    : tokenizer_(tokenizer),
      format_(format),
      options_(options),
      parser_(format, options),
      repetition_(options.repetition) {
  if (tokenizer) detokenizer_.emplace(*tokenizer, /*skip_special_tokens=*/false);
}

Event ChoiceDecoder::push(Update update) {
  if (update.finish == FinishReason::error) throw Error(update.error);
  if (update.finish == FinishReason::cancelled) fail("the engine has stopped");

  Event event{.prompt_scores = std::move(update.prompt_scores)};
  std::optional<Token> stop_token;
  bool repeats = false;
  for (ScoredToken& scored : update.tokens) {
    if (parser_.stopped() || repeats) break;
    ++tokens_;
    if (update.finish == FinishReason::stop && &scored == &update.tokens.back()) stop_token = scored.token;
    if (!stop_token || options_.include_stop) decode(scored.token, event.pieces);
    if (parser_.in_reasoning()) ++event.reasoning_tokens;
    repeats = repetition_.push(scored.token) && tokens_ >= options_.min_tokens && !stop_token;
    event.tokens.push_back(std::move(scored));
  }
  if (!update.finish && !parser_.stopped() && !repeats) return event;

  if (detokenizer_) parser_.push(detokenizer_->finish(), /*may_stop=*/false, event.pieces);
  event.finish = parser_.finish(update.finish == FinishReason::length || repeats, event.pieces);
  if (repeats && !parser_.stopped()) event.finish = {Finish::Reason::repetition, "repetition_detected"};
  if (stop_token && std::ranges::count(options_.stop_tokens, *stop_token) > 0) event.finish->matched = *stop_token;
  return event;
}

void ChoiceDecoder::decode(Token token, Pieces& out) {
  if (!detokenizer_) return;
  const bool skipped = options_.skip_special_tokens && tokenizer_->is_special(token);
  if (skipped && !format_.is_markup(tokenizer_->bytes(token))) return;
  parser_.push(detokenizer_->push(token), tokens_ > options_.min_tokens, out);
}

}  // namespace sluice::chat
