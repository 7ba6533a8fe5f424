#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "chat/event.h"
#include "chat/markers.h"
#include "chat/reply_format.h"

namespace sluice::chat {

// Separates tool calls from the text of an answer as it is written. This class reads the text between calls, and a
// subclass reads the calls. What starts like a call and turns out not to be one stays text.
class CallParser {
 public:
  static std::unique_ptr<CallParser> create(const ReplyFormat& format);
  virtual ~CallParser() = default;

  Pieces push(std::string_view text);

  // `cut` says that the model did not end the reply itself. An open call is then left open, so that no client runs it.
  Pieces finish(bool cut);

  // Whether there were calls, and the last one is complete.
  bool called() const { return calls_ > 0 && state_ != State::call; }

 protected:
  static constexpr size_t kLongestName = 256;

  explicit CallParser(const ReplyFormat& format) : format_(format) {}

  // Reads on in a call that starts at the cursor. Returns false when it needs more text.
  virtual bool read_call() = 0;

  // The model has ended the reply inside an announced call.
  virtual void close_call() = 0;

  // Forgets the last call.
  virtual void reset() = 0;

  const ReplyFormat& format() const { return format_; }
  std::string_view rest() const { return std::string_view(buffer_).substr(cursor_); }
  void advance(size_t bytes) { cursor_ += bytes; }
  bool announced() const { return state_ == State::call; }

  // The marker that `text` starts with, empty if none, and nullopt if only more text can tell.
  static std::optional<std::string_view> leading(std::string_view text, const Markers& markers);

  // Moves past whitespace and the leading() marker.
  std::optional<std::string_view> take(const Markers& markers);

  // Commits to a call, or gives up if `name` is none. Without an opener, only a declared tool makes a call.
  void announce(std::string_view name, bool has_opener);
  void write_arguments(std::string_view text);

  // Ends an announced call, and turns any other back into text.
  void end_call();

 private:
  enum class State { text, possible_call, call };

  void read();
  bool read_text();
  bool may_start_bare_call() const;
  void write_text(std::string_view text);
  void write_call(Piece::Kind kind, std::string_view text);
  void discard_read();

  const ReplyFormat& format_;
  State state_ = State::text;
  std::string buffer_;  // holds a possible call from its start
  size_t cursor_ = 0;
  size_t next_try_ = 0;               // the size that the rest must reach
  TrailingSpace space_{kWhitespace};  // dropped if a call follows
  bool after_text_ = false;           // since the start or the last call
  int calls_ = 0;
  Pieces out_;
};

std::unique_ptr<CallParser> make_xml_call_parser(const ReplyFormat& format);
std::unique_ptr<CallParser> make_literal_call_parser(const ReplyFormat& format);
std::unique_ptr<CallParser> make_json_call_parser(const ReplyFormat& format);

}  // namespace sluice::chat
