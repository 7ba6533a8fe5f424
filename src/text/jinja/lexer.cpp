#include "text/jinja/lexer.h"

#include <algorithm>
#include <cctype>
#include <optional>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace sluice::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_part(char c) { return !utf8::is_ascii(c) || std::isalnum(c) != 0 || c == '_'; }
bool is_one_of(char c, std::string_view set) { return set.find(c) != kNowhere; }

// Every line ending becomes \n, and the file's last one goes.
std::string with_plain_newlines(std::string_view source) {
  std::string plain;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) plain += source[i] == '\r' ? '\n' : source[i];
  }
  if (plain.ends_with('\n')) plain.pop_back();
  return plain;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != kNowhere && !is_one_of(peek(tag + 1), "{%#")) tag = rest_.find('{', tag + 1);
      data(std::min(tag, rest_.size()));
      if (rest_.empty()) break;
      if (rest_[1] == '#') {
        comment();
      } else if (const size_t size = bare_tag(rest_, "raw"); size != 0) {
        raw(size);
      } else {
        code();
      }
    }
    emit(Lexeme::end, "the end");
    return std::move(lexemes_);
  }

 private:
  char peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }
  void emit(Lexeme::Type type, std::string_view text) { lexemes_.push_back({type, std::string(text), line_}); }
  void skip_space() { take(rest_.size() - utf8::strip_left(rest_, is_space).size()); }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // The length of {% name %} at the start of `text`, or 0.
  static size_t bare_tag(std::string_view text, std::string_view name) {
    if (!text.starts_with("{%") || text.size() < 3) return 0;
    std::string_view inside = utf8::strip_left(text.substr(is_one_of(text[2], "-+") ? 3 : 2), is_space);
    if (!inside.starts_with(name)) return 0;
    inside = utf8::strip_left(inside.substr(name.size()), is_space);
    if (inside.starts_with('-') || inside.starts_with('+')) inside.remove_prefix(1);
    return inside.starts_with("%}") ? text.size() - inside.size() + 2 : 0;
  }

  // The text before a tag, less the white space that the tag strips.
  void data(size_t size) {
    const bool starts_line = rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = utf8::strip_right(text, is_space);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const std::string_view kept =
          utf8::strip_right(text, [](char32_t code) { return code != '\n' && is_space(code); });
      if (kept.empty() ? starts_line : kept.back() == '\n') text = kept;
    }
    if (!text.empty()) emit(Lexeme::data, text);
  }

  // Passes the rest of a tag, and the white space that the tag strips after it.
  void close(size_t size, bool trims_newline) {
    const std::string_view tag = take(size);
    const char sign = tag.size() > 2 ? tag[tag.size() - 3] : ' ';
    if (sign == '-') skip_space();
    if (sign != '+' && trims_newline && peek(0) == '\n') take(1);
  }

  void open() { take(is_one_of(peek(2), "-+") ? 3 : 2); }

  void comment() {
    open();
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail_at(line_, "a comment is not closed");
    close(end + 2, true);
  }

  void raw(size_t tag_size) {
    close(tag_size, false);
    size_t end = rest_.find("{%");
    while (end != kNowhere && bare_tag(rest_.substr(end), "endraw") == 0) end = rest_.find("{%", end + 1);
    if (end == kNowhere) fail_at(line_, "a raw block is not closed");
    data(end);
    close(bare_tag(rest_, "endraw"), true);
  }

  void code() {
    const bool is_block = rest_[1] == '%';
    const std::string_view closer = is_block ? "%}" : "}}";
    emit(is_block ? Lexeme::block_open : Lexeme::print_open, rest_.substr(0, 2));
    open();
    for (int braces = 0;;) {
      skip_space();
      if (rest_.empty()) fail_at(line_, format("'{}' is missing", closer));
      const size_t sign = rest_[0] == '-' || (is_block && rest_[0] == '+') ? 1 : 0;
      if (braces == 0 && rest_.substr(sign).starts_with(closer)) {
        emit(is_block ? Lexeme::block_close : Lexeme::print_close, closer);
        return close(sign + 2, is_block);
      }
      braces += rest_[0] == '{' ? 1 : rest_[0] == '}' ? -1 : 0;
      word();
    }
  }

  size_t run_end(size_t from, bool (*belongs)(char)) const {
    while (belongs(peek(from))) ++from;
    return from;
  }

  void word() {
    if (is_digit(rest_[0])) return number();
    if (is_name_part(rest_[0])) return emit(Lexeme::name, take(run_end(0, is_name_part)));
    if (is_one_of(rest_[0], "\"'")) return string();
    const bool is_pair =
        (is_one_of(rest_[0], "=!<>") && peek(1) == '=') || (is_one_of(rest_[0], "/*") && peek(1) == rest_[0]);
    emit(Lexeme::symbol, take(is_pair ? 2 : 1));
  }

  void number() {
    if (rest_[0] == '0' && is_one_of(peek(1), "xXoObB")) return emit(Lexeme::integer, take(run_end(0, is_name_part)));
    const auto digits_end = [&](size_t from) { return run_end(from, [](char c) { return is_digit(c) || c == '_'; }); };
    const size_t whole = digits_end(0);
    size_t end = whole;
    if (const bool is_index = lexemes_.back().type == Lexeme::symbol && lexemes_.back().text == "."; !is_index) {
      if (peek(end) == '.' && is_digit(peek(end + 1))) end = digits_end(end + 1);
      const size_t exponent = end + (is_one_of(peek(end + 1), "+-") ? 2 : 1);
      if (is_one_of(peek(end), "eE") && is_digit(peek(exponent))) end = digits_end(exponent);
    }
    emit(end == whole ? Lexeme::integer : Lexeme::real, take(end));
  }

  void string() {
    const int line = line_;
    const char quote = take(1)[0];
    std::string content;
    while (peek(0) != quote) {
      if (rest_.empty()) fail_at(line, "a string is not closed");
      if (const char next = take(1)[0]; next == '\\') {
        escape(content);
      } else {
        content += next;
      }
    }
    take(1);
    emit(Lexeme::string, content);
  }

  // Python's escapes, after the backslash. An unknown one keeps its backslash.
  void escape(std::string& content) {
    const char type = peek(0);
    const auto code_point = [&](size_t digits, int base) {
      const std::optional<Integer> code = parse_integer(take(digits), base);
      if (!code || *code < 0 || *code > 0x10FFFF || *code >> 11 == 0xD800 >> 11)
        fail_at(line_, "a string has a bad escape");
      utf8::append(content, static_cast<char32_t>(*code));
    };
    if (const size_t index = std::string_view("abfnrtv\\'\"").find(type); index != kNowhere) {
      content += "\a\b\f\n\r\t\v\\'\""[index];
      take(1);
    } else if (is_one_of(type, "xuU")) {
      take(1);
      code_point(type == 'x' ? 2 : type == 'u' ? 4 : 8, 16);
    } else if (is_one_of(type, "01234567")) {
      code_point(std::min<size_t>(3, rest_.substr(0, 3).find_first_not_of("01234567")), 8);
    } else if (type == 'N') {
      fail_at(line_, "the escape \\N is not supported");
    } else if (type == '\n') {
      take(1);
    } else {
      content += '\\';
    }
  }

  std::string_view source_, rest_;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(with_plain_newlines(source)).run(); }

void fail_at(int line, std::string_view message) { fail("template line {}: {}", line, message); }

}  // namespace sluice::jinja
