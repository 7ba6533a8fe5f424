#pragma once

#include <memory>
#include <string_view>

#include "chat/call_parser.h"
#include "chat/event.h"
#include "chat/generation_options.h"
#include "chat/reasoning_splitter.h"
#include "chat/stop_scanner.h"

namespace sluice::chat {

// Turns the text of one reply into pieces: it splits off the reasoning, cuts the answer at a stop string, and finds
// the calls in what is left. The result does not depend on how the text is divided. Keeps references to its arguments.
class ReplyParser {
 public:
  ReplyParser(const ReplyFormat& format, const GenerationOptions& options);

  // A stop string counts only if `may_stop`.
  void push(std::string_view text, bool may_stop, Pieces& out);
  bool in_reasoning() const { return splitter_->in_reasoning(); }
  bool stopped() const { return stops_.matched().has_value(); }

  // `out_of_tokens` says that the reply was cut short at a limit.
  Finish finish(bool out_of_tokens, Pieces& out);

 private:
  void route(const Pieces& pieces, bool may_stop, Pieces& out);
  void read_answer(std::string_view text, Pieces& out);

  bool include_reasoning_;
  std::unique_ptr<ReplySplitter> splitter_;
  StopScanner stops_;
  std::unique_ptr<CallParser> calls_;
};

}  // namespace sluice::chat
