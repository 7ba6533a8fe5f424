#pragma once

#include <string>
#include <string_view>

#include "chat/reasoning_splitter.h"

namespace sluice::chat {

// Splits a reply in gpt-oss's format, harmony: messages whose headers name a channel and perhaps a recipient.
//
//   <|channel|>analysis<|message|>REASONING<|end|>
//   <|start|>assistant<|channel|>final<|message|>ANSWER
//   <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
//
// A call is passed on as text, with its header in the one spelling that the call parser knows.
class HarmonySplitter final : public ReplySplitter {
 public:
  explicit HarmonySplitter(const ReplyFormat& format);

  Pieces push(std::string_view text) override;
  Pieces finish(bool cut) override;
  bool in_reasoning() const override { return state_ == State::reasoning; }

 private:
  enum class State { header, reasoning, answer, call };

  bool read_header();
  bool read_body();
  void write(std::string_view text);

  const ReplyFormat& format_;
  State state_;
  std::string buffer_;
  bool has_reasoned_ = false, has_answered_ = false;
  bool starts_message_ = false;
  Pieces out_;
};

}  // namespace sluice::chat
