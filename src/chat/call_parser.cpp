#include "chat/call_parser.h"

#include <cctype>
#include <utility>

#include "text/utf8.h"

namespace sluice::chat {

using Arguments = CallSyntax::Arguments;

std::unique_ptr<CallParser> CallParser::create(const ReplyFormat& format) {
  switch (format.calls->arguments) {
    case Arguments::json: return make_json_call_parser(format);
    case Arguments::qwen_tags:
    case Arguments::glm_tags: return make_xml_call_parser(format);
    default: return make_literal_call_parser(format);
  }
}

// A name or a number that never ends is scanned from its start in every try. So once it is long, the tries thin out.
Pieces CallParser::push(std::string_view text) {
  constexpr size_t kLong = 1024;
  buffer_ += text;
  if (rest().size() < next_try_) return {};
  read();
  next_try_ = rest().size() > kLong ? rest().size() * 9 / 8 : 0;
  return std::exchange(out_, {});
}

void CallParser::read() {
  while (state_ == State::text ? read_text() : read_call()) {
  }
  if (state_ != State::possible_call) discard_read();
}

Pieces CallParser::finish(bool cut) {
  if (next_try_ > 0) read();
  if (state_ == State::call) {
    if (!cut) close_call();
  } else if (after_text_ || calls_ == 0) {  // otherwise what is left is unfinished markup
    append(out_, Piece::Kind::text, space_.take() + buffer_);
  }
  return std::exchange(out_, {});
}

bool CallParser::read_text() {
  const CallSyntax& syntax = *format_.calls;
  if (!after_text_) {
    const size_t blank = rest().size() - trim_start(rest()).size();
    write_text(rest().substr(0, blank));
    advance(blank);
    if (calls_ > 0) {
      const auto separator = take(syntax.separators);
      if (!separator) return false;
      if (!separator->empty()) {
        space_.take();
        return true;
      }
    }
  }
  if (!may_start_bare_call()) {
    const MarkerMatch opener = find_marker(rest(), syntax.openers);
    write_text(rest().substr(0, opener.position));
    advance(opener.position);
    if (opener.marker.empty()) return false;
    if (syntax.named_messages) {
      advance(opener.marker.size());
      after_text_ = false;
      return true;
    }
  }
  discard_read();
  reset();
  state_ = State::possible_call;
  return true;
}

// Llama writes no opener, other models sometimes forget theirs, and the calls in a list share one.
bool CallParser::may_start_bare_call() const {
  const CallSyntax& syntax = *format_.calls;
  if (after_text_ || rest().empty()) return false;
  const auto first = static_cast<unsigned char>(rest()[0]);
  if (syntax.named_messages) return first != '<';
  if (syntax.arguments == Arguments::python) {
    return calls_ > 0 ? std::isalnum(first) != 0 || first == '_' : syntax.is_bare() && first == '[';
  }
  return syntax.arguments == Arguments::json && first == '{' &&
         (syntax.is_bare() || !format_.has_call_grammar() || calls_ > 0);
}

std::optional<std::string_view> CallParser::leading(std::string_view text, const Markers& markers) {
  for (const std::string_view marker : markers) {
    if (text.starts_with(marker)) return marker;
  }
  if (find_partial_marker(text, markers) == 0) return std::nullopt;
  return "";
}

std::optional<std::string_view> CallParser::take(const Markers& markers) {
  advance(rest().size() - trim_start(rest()).size());
  const auto marker = leading(rest(), markers);
  if (marker) advance(marker->size());
  return marker;
}

void CallParser::announce(std::string_view name, bool has_opener) {
  const bool plausible = !name.empty() && name.size() <= kLongestName && name.find_first_of(" \t\r\n<") == name.npos;
  if (!format_.find_tool(name) && !(has_opener && plausible)) return end_call();
  state_ = State::call;
  ++calls_;
  after_text_ = false;
  space_.take();
  write_call(Piece::Kind::call, name);
}

void CallParser::write_arguments(std::string_view text) { write_call(Piece::Kind::arguments, text); }

void CallParser::end_call() {
  if (state_ == State::possible_call) {
    cursor_ = utf8::first(buffer_).size;
    write_text(buffer_.substr(0, cursor_));
  }
  state_ = State::text;
}

void CallParser::write_text(std::string_view text) {
  const std::string passed = space_.pass(text);
  after_text_ = after_text_ || !passed.empty();
  append(out_, Piece::Kind::text, passed);
}

void CallParser::write_call(Piece::Kind kind, std::string_view text) {
  if (calls_ == 1 || !format_.one_call) append(out_, kind, text);
}

void CallParser::discard_read() { buffer_.erase(0, std::exchange(cursor_, 0)); }

}  // namespace sluice::chat
