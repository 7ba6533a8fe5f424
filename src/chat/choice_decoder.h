#pragma once

#include <optional>

#include "chat/repetition_detector.h"
#include "chat/reply_parser.h"
#include "engine/request.h"
#include "text/tokenizer.h"

namespace sluice::chat {

// Turns the engine's updates for one choice into events. Keeps references to its arguments.
class ChoiceDecoder {
 public:
  // Without a tokenizer, events have tokens but no pieces.
  ChoiceDecoder(const Tokenizer* tokenizer, const ReplyFormat& format, const GenerationOptions& options);

  // Drops the tokens that follow a stop string or a repetition. Throws Error if the engine gave up on the request.
  Event push(Update update);

 private:
  void decode(Token token, Pieces& out);

  const Tokenizer* tokenizer_;
  const ReplyFormat& format_;
  const GenerationOptions& options_;
  std::optional<Detokenizer> detokenizer_;
  ReplyParser parser_;
  RepetitionDetector repetition_;
  int tokens_ = 0;
};

}  // namespace sluice::chat
