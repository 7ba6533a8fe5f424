// Calls whose arguments are JSON. The name comes in the same object, or before it:
//
//   Hermes    <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
//   Llama     {"name": NAME, "parameters": {...}}
//   Mistral   [TOOL_CALLS][{"name": NAME, "arguments": {...}}, ...]   or   [TOOL_CALLS]NAME[ARGS]{...}
//   Kimi      <|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>
//   Cohere    <|START_ACTION|>[{"tool_call_id": "0", "tool_name": NAME, "parameters": {...}}, ...]<|END_ACTION|>
//   GLM-4     NAME, a newline, {...}<|assistant|>NAME, a newline, {...}
//
// and others that differ from these only in their markers.
#include <algorithm>
#include <utility>

#include "chat/call_arguments.h"
#include "chat/call_parser.h"

namespace sluice::chat {
namespace {

// Finds the end of one JSON value, without judging it.
class ValueScanner {
 public:
  // How many bytes of `text` belong to the value.
  size_t scan(std::string_view text) {
    size_t length = 0;
    for (; length < text.size() && !done_; ++length) {
      const char c = text[length];
      if (in_string_) {
        in_string_ = escaped_ || c != '"';
        escaped_ = !escaped_ && c == '\\';
        done_ = !in_string_ && depth_ == 0;
      } else if (depth_ == 0 && (c == ',' || c == '}' || c == ']')) {
        done_ = true;  // what follows a number or a literal
        break;
      } else if (c == '"') {
        in_string_ = true;
      } else if (c == '{' || c == '[') {
        ++depth_;
      } else if (c == '}' || c == ']') {
        done_ = --depth_ == 0;
      }
    }
    return length;
  }

  bool done() const { return done_; }

 private:
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  bool done_ = false;
};

class JsonCallParser final : public CallParser {
 public:
  explicit JsonCallParser(const ReplyFormat& format) : CallParser(format) {}

 private:
  static constexpr size_t kLongestGap = 256;  // from a name to its first argument

  enum class Part { opener, first_line, bare_name, bare_arguments, next_member, key, colon, value, arguments };

  struct Call {
    Part part = Part::opener;
    bool has_opener = false;
    bool in_object = false;
    ValueScanner scanner;
    std::string scanned;
    std::string key;
    std::string name;
    std::optional<std::string> arguments;  // those that could not be streamed
  };

  void reset() override { call_ = {.part = format().calls->named_messages ? Part::first_line : Part::opener}; }

  bool read_call() override {
    switch (call_.part) {
      case Part::opener: return read_opener();
      case Part::first_line: return read_first_line();
      case Part::bare_name: return read_bare_name();
      case Part::bare_arguments: return read_bare_arguments();
      case Part::next_member: return read_next_member();
      case Part::key: return read_key();
      case Part::colon: return read_colon();
      case Part::value: return read_value();
      case Part::arguments: return read_arguments();
    }
    return false;
  }

  void close_call() override {
    if (call_.part == Part::bare_arguments) write_arguments("{}");
    if (call_.part != Part::arguments) end_call();
  }

  bool read_opener() {
    const auto opener = take(format().calls->openers);
    if (!opener) return false;
    if (!opener->empty()) {
      call_.has_opener = true;
    } else if (rest().starts_with('[')) {
      advance(1);
    } else if (rest().starts_with('{')) {
      advance(1);
      call_.in_object = true;
      call_.part = Part::next_member;
    } else if (!format().calls->name_ends.empty()) {
      call_.part = Part::bare_name;
    } else {
      end_call();
    }
    return true;
  }

  // No marker sets these calls apart from text, so it takes a declared name on a line of its own, and then the start of
  // a JSON object. Under a grammar it takes the grammar's spelling, the only one that text cannot have.
  bool read_first_line() {
    const std::string_view name = rest().substr(0, rest().find_first_of(kWhitespace));
    const std::string_view after = rest().substr(name.size()), object = trim_start(after);
    const std::string_view gap = after.substr(0, after.size() - object.size());
    const auto may_grow_into = [&](const Tool& tool) { return tool.name.starts_with(name); };
    if (after.empty() && std::ranges::any_of(format().tools, may_grow_into)) return false;

    const std::string_view inside = object.starts_with('{') ? trim_start(object.substr(1)) : "";
    const bool possible = format().find_tool(name) && (object.empty() || object.starts_with('{')) &&
                          after.size() - inside.size() <= kLongestGap;
    if (possible && inside.empty()) return false;
    const bool own_line = format().has_call_grammar() ? gap == "\n" : gap.find('\n') != gap.npos;
    if (possible && own_line && (inside.starts_with('"') || inside.starts_with('}'))) {
      advance(name.size() + gap.size());
      start_scanning(Part::arguments);
      announce(name, /*has_opener=*/false);
    } else {
      end_call();
    }
    return true;
  }

  bool read_bare_name() {
    const MarkerMatch end = find_marker(rest(), format().calls->name_ends);
    if (end.marker.empty() && end.position <= kLongestName) return false;
    std::string_view name = trim_end(rest().substr(0, end.position));
    if (format().calls->ids == CallSyntax::Ids::name_and_index) {
      constexpr std::string_view kPrefix = "functions.";
      if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
      name = name.substr(0, name.rfind(':'));
    }
    advance(end.position);
    call_.part = Part::bare_arguments;
    announce(end.position <= kLongestName ? name : "", call_.has_opener);
    return true;
  }

  bool read_bare_arguments() {
    const size_t start = std::min(rest().find('{'), rest().size());
    advance(start);
    if (rest().empty()) return false;
    start_scanning(Part::arguments);
    return true;
  }

  bool read_next_member() {
    const auto mark = take(member_ends_);
    if (!mark) return false;
    if (*mark == ",") return true;
    if (mark->empty() && rest().starts_with('"')) {
      start_scanning(Part::key);
    } else {
      end_object();
    }
    return true;
  }

  bool read_key() {
    if (!scan()) return false;
    call_.key = unquote_json(call_.scanned).value_or("");
    if (call_.key == "parameters") call_.key = "arguments";
    if (call_.key == "tool_name") call_.key = "name";
    if (call_.key == "tool_call_id") call_.key = "id";
    call_.part = Part::colon;
    // An answer that is plain JSON is let go at its first key, so that it streams.
    const bool known = call_.key == "name" || call_.key == "arguments" || call_.key == "type" || call_.key == "id";
    if (!known && !call_.has_opener && !announced()) end_call();
    return true;
  }

  bool read_colon() {
    const auto colon = take(colon_);
    if (!colon) return false;
    if (!colon->empty()) return true;
    const bool streams = call_.key == "arguments" && !call_.name.empty() && !announced() && rest().starts_with('{');
    start_scanning(streams ? Part::arguments : Part::value);
    if (streams) announce(call_.name, call_.has_opener);
    return true;
  }

  bool read_value() {
    if (!scan()) return false;
    const std::optional<std::string> text = unquote_json(call_.scanned);
    if (call_.key == "name") call_.name = text.value_or("");
    if (call_.key == "arguments") call_.arguments = text.value_or(call_.scanned);
    call_.part = Part::next_member;
    return true;
  }

  bool read_arguments() {
    const bool done = scan();
    write_arguments(std::exchange(call_.scanned, {}));
    if (!done) return false;
    call_.part = Part::next_member;
    if (!call_.in_object) end_call();
    return true;
  }

  void end_object() {
    if (!announced() && (call_.has_opener || call_.arguments)) {
      announce(call_.name, call_.has_opener);
      if (!announced()) return;
      write_arguments(call_.arguments && call_.arguments->starts_with('{') ? *call_.arguments : "{}");
    }
    end_call();
  }

  void start_scanning(Part part) {
    call_.part = part;
    call_.scanner = {};
    call_.scanned.clear();
  }

  bool scan() {
    const size_t length = call_.scanner.scan(rest());
    call_.scanned += rest().substr(0, length);
    advance(length);
    return call_.scanner.done();
  }

  const Markers member_ends_{",", "}"};
  const Markers colon_{":"};
  Call call_;
};

}  // namespace

std::unique_ptr<CallParser> make_json_call_parser(const ReplyFormat& format) {
  return std::make_unique<JsonCallParser>(format);
}

}  // namespace sluice::chat
