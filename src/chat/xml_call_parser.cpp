// Qwen's and GLM's calls, in which a value is bare text and only the tool's schema tells its type:
//
//   <tool_call>               <tool_call>NAME
//   <function=NAME>           <arg_key>KEY</arg_key>
//   <parameter=KEY>           <arg_value>VALUE</arg_value>
//   VALUE                     </tool_call>
//   </parameter>
//   </function>
//   </tool_call>
#include <utility>

#include "chat/call_arguments.h"
#include "chat/call_parser.h"

namespace sluice::chat {
namespace {

constexpr std::string_view kCall = "<tool_call>";
constexpr std::string_view kFunction = "<function=";

struct Tags {
  Markers name_ends, key_ends;
  Markers next;                  // the first starts a key, and the others end the call
  Markers value_ends;            // the first is the closing tag
  std::string_view value_start;  // without one, a newline may start a value
};

const Tags& tags_of(const CallSyntax& syntax) {
  static const Tags qwen{.name_ends = {">", "\n"},
                         .key_ends = {">", "\n"},
                         .next = {"<parameter=", "</function>", "</tool_call>"},
                         .value_ends = {"</parameter>", "\n</parameter>", "\n</function>\n</tool_call>"}};
  static const Tags glm{.name_ends = {"\n", "<"},
                        .key_ends = {"</arg_key>"},
                        .next = {"<arg_key>", "</tool_call>"},
                        .value_ends = {"</arg_value>"},
                        .value_start = "<arg_value>"};
  return syntax.arguments == CallSyntax::Arguments::glm_tags ? glm : qwen;
}

class XmlCallParser final : public CallParser {
 public:
  explicit XmlCallParser(const ReplyFormat& format) : CallParser(format), tags_(tags_of(*format.calls)) {}

 private:
  enum class Part { opener, name, next, key, value_start, value };

  struct Call {
    Part part = Part::opener;
    bool has_opener = false;
    std::shared_ptr<const Json> schema;
    int parameters = 0;
    std::optional<ValueTypes> types;  // of the current value
    std::string value;                // what has not been written of it
    bool in_string = false;           // its opening quote has been written
  };

  void reset() override { call_ = {}; }

  bool read_call() override {
    switch (call_.part) {
      case Part::opener: return read_opener();
      case Part::name: return read_name();
      case Part::next: return read_next();
      case Part::key: return read_key();
      case Part::value_start: return read_value_start();
      case Part::value: return read_value();
    }
    return false;
  }

  void close_call() override {
    if (call_.part == Part::value && is_closing_tag(find_marker(rest(), tags_.value_ends).marker)) {
      end_value();
    }
    if (call_.part == Part::next) end_function();
  }

  bool read_opener() {
    const auto tag = take(format().calls->openers);
    if (!tag) return false;
    if (*tag == kFunction) {
      call_.part = Part::name;
    } else if (*tag == kCall && !call_.has_opener) {
      call_.has_opener = true;
      if (!tags_.value_start.empty()) call_.part = Part::name;
    } else {
      end_call();
    }
    return true;
  }

  bool read_name() {
    const auto name = take_until(tags_.name_ends);
    if (!name) return false;
    const Tool* tool = format().find_tool(*name);
    call_.schema = parse_schema(tool ? tool->parameters : "");
    call_.part = Part::next;
    announce(*name, call_.has_opener);
    return true;
  }

  bool read_next() {
    const MarkerMatch tag = find_marker(rest(), tags_.next);
    advance(tag.position + tag.marker.size());
    if (tag.marker.empty()) return false;
    if (tag.marker == tags_.next.front()) {
      call_.part = Part::key;
    } else {
      end_function();
    }
    return true;
  }

  bool read_key() {
    const auto key = take_until(tags_.key_ends);
    if (!key) return false;
    advance(find_marker(rest(), tags_.key_ends).marker.size());
    write_arguments((call_.parameters++ == 0 ? "{\"" : ", \"") + escape_json(*key) + "\": ");
    call_.types = ValueTypes::of_parameter(*call_.schema, *key);
    call_.part = Part::value_start;
    return true;
  }

  // In Qwen's tags, one newline at each end of a value belongs to the markup. All other whitespace is data.
  bool read_value_start() {
    if (!tags_.value_start.empty()) {
      if (!take({tags_.value_start})) return false;
    } else if (rest().empty()) {
      return false;
    } else if (rest().starts_with('\n')) {
      advance(1);
    }
    call_.part = Part::value;
    return true;
  }

  bool read_value() {
    const MarkerMatch end = find_marker(rest(), tags_.value_ends);
    read_into_value(end.position);
    if (end.marker.empty()) return false;
    if (is_closing_tag(end.marker)) {
      // A value may quote the closing tag, which therefore counts only before another tag.
      const auto next = leading(trim_start(rest().substr(end.marker.size())), tags_.next);
      if (!next) return false;
      if (next->empty()) {
        read_into_value(end.marker.size());
        return true;
      }
    }
    end_value();
    return true;
  }

  void read_into_value(size_t bytes) {
    call_.value += rest().substr(0, bytes);
    advance(bytes);
    if (!call_.in_string && call_.types->is_string(call_.value)) {
      call_.in_string = true;
      write_arguments("\"");
    }
    if (call_.in_string) write_arguments(escape_json(std::exchange(call_.value, {})));
  }

  void end_value() {
    write_arguments(std::exchange(call_.in_string, false) ? "\"" : call_.types->to_json(call_.value));
    call_.value.clear();
    call_.part = Part::next;
  }

  void end_function() {
    write_arguments(call_.parameters == 0 ? "{}" : "}");
    end_call();
  }

  // Stops before the end.
  std::optional<std::string> take_until(const Markers& ends) {
    const MarkerMatch end = find_marker(rest(), ends);
    if (end.marker.empty()) return std::nullopt;
    std::string text(trim_end(trim_start(rest().substr(0, end.position))));
    advance(end.position);
    return text;
  }

  bool is_closing_tag(std::string_view marker) const { return marker.ends_with(tags_.value_ends.front()); }

  const Tags& tags_;
  Call call_;
};

}  // namespace

std::unique_ptr<CallParser> make_xml_call_parser(const ReplyFormat& format) {
  return std::make_unique<XmlCallParser>(format);
}

}  // namespace sluice::chat
