#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "chat/call_parser.h"
#include "chat/event.h"
#include "chat/reply_format.h"

namespace sluice::chat {

// Separates a reply's reasoning from its answer, and drops the tags and the newlines around them.
//
// Models sometimes make their calls without leaving the reasoning. Complete calls to declared tools with which the
// reply ends therefore count as the answer. A call that other text follows was only a thought.
class ReasoningSplitter {
 public:
  explicit ReasoningSplitter(const ReplyFormat& format);

  // Both return pieces of reasoning and text.
  Pieces push(std::string_view text);
  Pieces finish(bool cut);

  bool in_reasoning() const { return state_ == State::reasoning; }

 private:
  enum class State { start, reasoning, gap, answer };

  void read_reasoning(std::string_view text);
  void write_reasoning(std::string_view text);
  bool only_declared_calls(const Pieces& pieces) const;

  const ReplyFormat& format_;
  State state_;
  std::string buffer_;
  bool has_reasoned_ = false;
  TrailingSpace newlines_{"\n"};
  std::string suspect_;                // reasoning that may be calls
  std::unique_ptr<CallParser> trial_;  // has read all of suspect_
  Pieces out_;
};

}  // namespace sluice::chat
