#include "chat/harmony_splitter.h"

#include <array>
#include <utility>

namespace sluice::chat {
namespace {

constexpr std::string_view kMessage = "<|message|>";
constexpr size_t kLongestHeader = 512;

// A message ends only where another starts, so it may quote these tokens one by one.
constexpr std::array<std::string_view, 3> kEnds{"<|end|><|start|>", "<|call|><|start|>", "<|return|><|start|>"};

std::string_view word_after(std::string_view header, std::string_view marker) {
  const size_t at = header.find(marker);
  if (at == std::string_view::npos) return {};
  const std::string_view rest = trim_start(header.substr(at + marker.size()));
  return rest.substr(0, rest.find_first_of("< \t\r\n"));
}

}  // namespace

HarmonySplitter::HarmonySplitter(const ReplyFormat& format)
    : format_(format),
      state_(format.starts_in_answer      ? State::answer
             : format.starts_in_reasoning ? State::reasoning
                                          : State::header) {}

Pieces HarmonySplitter::push(std::string_view text) {
  buffer_ += text;
  while (state_ == State::header ? read_header() : read_body()) {
  }
  return std::exchange(out_, {});
}

Pieces HarmonySplitter::finish(bool /*cut*/) {
  // A model that ignores the format has answered in what should be its first header.
  const bool plain = state_ == State::header && !starts_message_ && buffer_.find("<|") == std::string::npos;
  if (plain) state_ = State::answer;
  if (plain || (state_ != State::header && buffer_.find("|>") == std::string::npos)) write(buffer_);
  return std::exchange(out_, {});
}

bool HarmonySplitter::read_header() {
  const MarkerMatch end = find_marker(buffer_, {&kMessage, 1});
  if (end.position > kLongestHeader) {
    state_ = State::answer;
    return true;
  }
  if (end.marker.empty()) return false;
  const std::string_view header = std::string_view(buffer_).substr(0, end.position);
  const std::string_view recipient = word_after(header, "to="), channel = word_after(header, "<|channel|>");
  constexpr std::string_view kFunctions = "functions.";
  const std::string_view name = recipient.substr(recipient.starts_with(kFunctions) ? kFunctions.size() : 0);
  // A message to a tool that was not offered, such as the built-in browser, is only a thought.
  if (format_.calls && !name.empty() && (name != recipient || format_.find_tool(name))) {
    state_ = State::call;
    write(std::string(format_.calls->frame.before_name).append(name).append(format_.calls->frame.after_name));
  } else {
    state_ = channel == "analysis" || !recipient.empty() ? State::reasoning : State::answer;
  }
  starts_message_ = true;
  buffer_.erase(0, end.position + kMessage.size());
  return true;
}

bool HarmonySplitter::read_body() {
  const MarkerMatch end = find_marker(buffer_, kEnds);
  write(std::string_view(buffer_).substr(0, end.position));
  buffer_.erase(0, end.position + end.marker.size());
  if (end.marker.empty()) return false;
  state_ = State::header;
  starts_message_ = true;
  return true;
}

void HarmonySplitter::write(std::string_view text) {
  if (text.empty()) return;
  const Piece::Kind kind = state_ == State::reasoning ? Piece::Kind::reasoning : Piece::Kind::text;
  if (state_ != State::call) {
    const bool follows_another = std::exchange(state_ == State::reasoning ? has_reasoned_ : has_answered_, true);
    if (std::exchange(starts_message_, false) && follows_another) append(out_, kind, "\n");
  }
  append(out_, kind, text);
}

}  // namespace sluice::chat
