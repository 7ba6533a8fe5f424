#include "chat/reasoning_splitter.h"

#include <algorithm>
#include <utility>

namespace sluice::chat {

ReasoningSplitter::ReasoningSplitter(const ReplyFormat& format)
    : format_(format), state_(format.reasoning ? State::start : State::answer) {}

Pieces ReasoningSplitter::push(std::string_view text) {
  buffer_ += text;
  // A model may write thousands of newlines, and looking at them all for each would take quadratic time.
  if (holds_only_space_ && trim_start(text).empty()) return {};
  if (state_ == State::start) {
    const std::string_view open = format_.reasoning->open;
    const std::string_view start = trim_start(buffer_);
    const bool opens = start.starts_with(open);
    holds_only_space_ = start.empty();
    if (!opens && open.starts_with(start)) return {};
    if (opens) buffer_.erase(0, buffer_.size() - start.size() + open.size());
    state_ = opens || format_.starts_in_reasoning ? State::reasoning : State::wrapper;
  }
  if (state_ == State::reasoning) {
    const MarkerMatch close = find_marker(buffer_, {&format_.reasoning->close, 1});
    read_reasoning(std::string_view(buffer_).substr(0, close.position));
    buffer_.erase(0, close.position + close.marker.size());
    if (!close.marker.empty()) state_ = State::gap;
  }
  if (state_ == State::gap && !trim_start(buffer_).empty()) {
    write_reasoning(std::exchange(suspect_, {}));
    buffer_.erase(0, buffer_.find_first_not_of('\n'));
    state_ = State::wrapper;
  }
  if (state_ == State::wrapper) read_wrapper();
  if (state_ == State::answer) read_answer();
  holds_only_space_ = (state_ == State::gap || state_ == State::wrapper) && trim_start(buffer_).empty();
  return std::exchange(out_, {});
}

Pieces ReasoningSplitter::finish(bool cut) {
  if ((state_ == State::start && !format_.starts_in_reasoning) || state_ >= State::wrapper) {
    append(out_, Piece::Kind::text, buffer_);
  } else {
    if (state_ != State::gap) read_reasoning(buffer_);
    if (trial_ && !cut && only_declared_calls(trial_->finish(cut)) && trial_->called()) {
      append(out_, Piece::Kind::text, suspect_);
    } else {
      write_reasoning(suspect_);
    }
  }
  return std::exchange(out_, {});
}

void ReasoningSplitter::read_wrapper() {
  const std::string_view start = trim_start(buffer_);
  for (const ReasoningSyntax::Wrapper& wrapper : format_.reasoning->wrappers) {
    if (wrapper.needs_reasoning && !has_reasoned_) continue;
    if (start.starts_with(wrapper.open)) {
      buffer_.erase(0, buffer_.size() - start.size() + wrapper.open.size());
      wrapper_end_ = {wrapper.close};
      break;
    }
    if (wrapper.open.starts_with(start)) return;
  }
  state_ = State::answer;
}

void ReasoningSplitter::read_answer() {
  for (bool more = true; more;) {
    const MarkerMatch end = find_marker(buffer_, wrapper_end_);
    append(out_, Piece::Kind::text, std::string_view(buffer_).substr(0, end.position));
    buffer_.erase(0, end.position + end.marker.size());
    more = !end.marker.empty();
  }
}

void ReasoningSplitter::read_reasoning(std::string_view text) {
  if (!format_.calls || format_.has_call_grammar()) return write_reasoning(text);
  const auto clear = [&](size_t bytes) {
    write_reasoning(std::string_view(suspect_).substr(0, bytes));
    suspect_.erase(0, bytes);
  };
  suspect_ += text;
  while (!trial_ || !only_declared_calls(trial_->push(text))) {
    if (std::exchange(trial_, nullptr)) clear(1);
    const MarkerMatch opener = find_marker(suspect_, format_.calls->openers);
    clear(opener.position);
    if (opener.marker.empty()) return;
    trial_ = CallParser::create(format_);
    text = suspect_;
  }
}

void ReasoningSplitter::write_reasoning(std::string_view text) {
  if (!has_reasoned_) text = trim_start(text, "\n");
  has_reasoned_ = has_reasoned_ || !text.empty();
  append(out_, Piece::Kind::reasoning, newlines_.pass(text));
}

bool ReasoningSplitter::only_declared_calls(const Pieces& pieces) const {
  return std::ranges::all_of(pieces, [&](const Piece& piece) {
    return piece.kind == Piece::Kind::arguments || (piece.kind == Piece::Kind::call && format_.find_tool(piece.text));
  });
}

}  // namespace sluice::chat
