#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "chat/call_parser.h"
#include "chat/event.h"
#include "chat/reply_format.h"

namespace sluice::chat {

// Separates a reply's reasoning from its answer.
class ReplySplitter {
 public:
  virtual ~ReplySplitter() = default;

  // Both return pieces of reasoning and text.
  virtual Pieces push(std::string_view text) = 0;
  virtual Pieces finish(bool cut) = 0;

  virtual bool in_reasoning() const = 0;
};

// For reasoning between two tags, which it drops with the newlines around them.
//
// Models sometimes make their calls without leaving the reasoning. Complete calls to declared tools with which the
// reply ends therefore count as the answer. A call that other text follows was only a thought.
class ReasoningSplitter final : public ReplySplitter {
 public:
  explicit ReasoningSplitter(const ReplyFormat& format);

  Pieces push(std::string_view text) override;
  Pieces finish(bool cut) override;
  bool in_reasoning() const override { return state_ == State::reasoning; }

 private:
  enum class State { start, reasoning, gap, wrapper, answer };

  void read_wrapper();
  void read_answer();
  void read_reasoning(std::string_view text);
  void write_reasoning(std::string_view text);
  bool only_declared_calls(const Pieces& pieces) const;

  const ReplyFormat& format_;
  State state_;
  std::string buffer_;
  bool holds_only_space_ = false;  // while it waits for other text
  bool has_reasoned_ = false;
  Markers wrapper_end_;  // of the one that the answer has opened
  TrailingSpace newlines_{"\n"};
  std::string suspect_;                // reasoning that may be calls
  std::unique_ptr<CallParser> trial_;  // has read all of suspect_
  Pieces out_;
};

}  // namespace sluice::chat
