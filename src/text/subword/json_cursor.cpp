#include "text/subword/json_cursor.h"

#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/utf8.h"

namespace sluice::subword {

void JsonCursor::malformed() const {
  fail("the JSON {} at byte {}; download the file again", at_ < text_.size() ? "is malformed" : "ends early", at_);
}

char JsonCursor::peek() {
  for (; at_ < text_.size(); ++at_) {
    if (text_[at_] > ' ') return text_[at_];
  }
  malformed();
}

void JsonCursor::expect(char expected) {
  if (peek() != expected) malformed();
  ++at_;
}

std::string_view JsonCursor::escaped_string() {
  expect('"');
  size_t end = at_;
  while (end < text_.size() && text_[end] != '"') end += text_[end] == '\\' ? 2 : 1;
  const std::string_view escaped = text_.substr(at_, end - at_);
  at_ = end;
  expect('"');
  return escaped;
}

std::string_view JsonCursor::string() {
  std::string_view rest = escaped_string();
  if (rest.find('\\') == std::string_view::npos) return rest;
  const auto take_unit = [&] {
    uint32_t unit = 0;
    if (rest.size() < 6 || std::from_chars(&rest[2], &rest[2] + 4, unit, 16).ptr != &rest[2] + 4) malformed();
    rest.remove_prefix(6);
    return unit;
  };
  unescaped_.clear();
  while (!rest.empty()) {
    if (rest[0] != '\\') {
      unescaped_ += rest[0];
      rest.remove_prefix(1);
    } else if (rest[1] == 'u') {
      const uint32_t unit = take_unit();
      const bool is_high_surrogate = unit >> 10 == 0xD800 >> 10;
      utf8::append(unescaped_, is_high_surrogate ? 0x10000 + ((unit & 0x3FF) << 10 | (take_unit() & 0x3FF)) : unit);
    } else {
      const size_t index = std::string_view(R"("\/bfnrt)").find(rest[1]);
      if (index == std::string_view::npos) malformed();
      unescaped_ += "\"\\/\b\f\n\r\t"[index];
      rest.remove_prefix(2);
    }
  }
  return unescaped_;
}

int32_t JsonCursor::natural() {
  peek();
  int32_t number = -1;
  const char* end = std::from_chars(&text_[at_], text_.data() + text_.size(), number).ptr;
  if (number < 0) malformed();
  at_ = end - text_.data();
  return number;
}

double JsonCursor::number() {
  peek();
  double number = 0;
  const auto [end, error] = std::from_chars(&text_[at_], text_.data() + text_.size(), number);
  if (error != std::errc() || std::isnan(number)) malformed();
  at_ = end - text_.data();
  return number;
}

std::string_view JsonCursor::skip() {
  peek();
  const size_t start = at_;
  for (int64_t depth = 0;;) {
    const char next = peek();
    const bool closes = next == ']' || next == '}';
    if (depth == 0 && (closes || next == ',')) return text_.substr(start, at_ - start);
    if (next == '"') {
      escaped_string();
    } else {
      depth += closes ? -1 : next == '[' || next == '{' ? 1 : 0;
      ++at_;
    }
  }
}

}  // namespace sluice::subword
