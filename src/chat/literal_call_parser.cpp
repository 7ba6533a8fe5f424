// Calls whose arguments are literals much like JSON's, which are respelled as they arrive:
//
//   Python    [NAME(KEY="text", KEY=[True, None]), ...]
//   Gemma     <|tool_call>call:NAME{KEY:<|"|>text<|"|>,KEY:[true,null]}<tool_call|>
#include <algorithm>
#include <cctype>
#include <utility>

#include "chat/call_arguments.h"
#include "chat/call_parser.h"

namespace sluice::chat {
namespace {

bool is_hex(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char c) { return std::isxdigit(c) != 0; });
}

class LiteralCallParser final : public CallParser {
 public:
  explicit LiteralCallParser(const ReplyFormat& format)
      : CallParser(format),
        python_(format.calls->arguments == CallSyntax::Arguments::python),
        quotes_(python_ ? Markers{R"(""")", "'''", "\"", "'"} : Markers{kGemmaQuote}) {}

 private:
  enum class Part { opener, name, item, string };

  struct Call {
    Part part = Part::opener;
    bool has_opener = false;
    std::string closers;      // JSON's, of the open objects and arrays
    bool owes_comma = false;  // Python allows one before a closing bracket, so it waits for the next item
    Markers string_ends;
  };

  void reset() override { call_ = {}; }

  bool read_call() override {
    switch (call_.part) {
      case Part::opener: return read_opener();
      case Part::name: return read_name();
      case Part::item: return read_item();
      case Part::string: return read_string();
    }
    return false;
  }

  void close_call() override {}

  bool read_opener() {
    const auto opener = take(format().calls->openers);
    if (!opener) return false;
    if (!opener->empty()) {
      call_.has_opener = true;
    } else if (python_ && rest().starts_with('[')) {
      advance(1);
    } else {
      call_.part = Part::name;
    }
    return true;
  }

  bool read_name() {
    const size_t end = std::min(rest().find_first_of("({[]<,\"' \t\r\n"), rest().size());
    if (end == rest().size() && end <= kLongestName) return false;
    const bool opens = end <= kLongestName && rest()[end] == (python_ ? '(' : '{');
    call_.part = Part::item;
    announce(opens ? rest().substr(0, end) : "", call_.has_opener);
    if (announced()) advance(end);
    return true;
  }

  bool read_item() {
    advance(rest().size() - trim_start(rest()).size());
    // The start of a triple quote is a quote itself.
    if (rest().empty() || find_partial_marker(rest(), quotes_) == 0) return false;
    if (const std::string_view quote = leading(rest(), quotes_).value_or(""); !quote.empty()) {
      advance(quote.size());
      start_item("\"");
      call_.string_ends = python_ ? Markers{quote, "\\"} : Markers{quote};
      call_.part = Part::string;
      return true;
    }
    const char mark = rest()[0];
    if (kMarks.find(mark) == std::string_view::npos) return read_word();
    advance(1);
    if (mark == ',') {
      call_.owes_comma = true;
    } else if (mark == ':' || mark == '=') {
      write_arguments(": ");
    } else if (mark == '{' || mark == '[' || mark == '(') {
      const bool is_object = mark == '{' || call_.closers.empty();
      start_item(is_object ? "{" : "[");
      call_.closers += is_object ? '}' : ']';
    } else {
      call_.owes_comma = false;
      write_arguments(std::string(1, call_.closers.back()));
      call_.closers.pop_back();
      if (call_.closers.empty()) end_call();
    }
    return true;
  }

  // A key, a number or a constant.
  bool read_word() {
    const size_t end = rest().find_first_of(kMarks);
    if (end == std::string_view::npos) return false;
    const std::string_view word = trim_end(rest().substr(0, end));
    const bool is_key = rest()[end] == ':' || rest()[end] == '=';
    start_item(is_key ? "\"" + escape_json(word) + "\"" : ValueTypes::any().to_json(word));
    advance(end);
    return true;
  }

  bool read_string() {
    const MarkerMatch end = find_marker(rest(), call_.string_ends);
    write_arguments(escape_json(rest().substr(0, end.position)));
    advance(end.position);
    if (end.marker.empty()) return false;
    if (end.marker == "\\") return read_escape();
    advance(end.marker.size());
    write_arguments("\"");
    call_.part = Part::item;
    return true;
  }

  // As in Python, a backslash that starts no escape stands for itself.
  bool read_escape() {
    if (rest().size() < 2) return false;
    const char kind = rest()[1];
    const size_t digits = kind == 'u' ? 4 : kind == 'x' ? 2 : 0;
    const std::string_view code = rest().substr(2, digits);
    if (code.size() < digits && is_hex(code)) return false;
    const bool known =
        digits > 0 ? is_hex(code) : std::string_view(R"("'\/bfnrt)").find(kind) != std::string_view::npos;
    if (!known) {
      write_arguments(R"(\\)");
    } else if (kind == 'x') {
      write_arguments(std::string(R"(\u00)").append(code));
    } else {
      write_arguments(kind == '\'' ? "'" : rest().substr(0, 2 + digits));
    }
    advance(known ? 2 + digits : 1);
    return true;
  }

  void start_item(std::string_view json) {
    if (std::exchange(call_.owes_comma, false)) write_arguments(", ");
    write_arguments(json);
  }

  static constexpr std::string_view kMarks = ",:=()[]{}";

  const bool python_;
  const Markers quotes_;
  Call call_;
};

}  // namespace

std::unique_ptr<CallParser> make_literal_call_parser(const ReplyFormat& format) {
  return std::make_unique<LiteralCallParser>(format);
}

}  // namespace sluice::chat
