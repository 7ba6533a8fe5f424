#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace sluice::jinja {
namespace {

bool is_printable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return code == ' ' || (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_SO);
}

std::string repr_escape(uint32_t code) {
  if (is_printable(code)) return {};
  return code < 0x100     ? format("\\x{:02x}", code)
         : code < 0x10000 ? format("\\u{:04x}", code)
                          : format("\\U{:08x}", code);
}

std::string json_escape(uint32_t code, bool ensure_ascii) {
  if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
  if (code >= ' ' && !ensure_ascii) return {};
  if (code < 0x10000) return format("\\u{:04x}", code);
  return format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
}

class Printer {
 public:
  explicit Printer(Heap& heap) : heap_(heap) {}

  std::string_view result() { return heap_.text(out_).text; }

  void repr(const Value& value) {
    const Heap::Level level(heap_);
    switch (value.kind) {
      case Kind::undefined: return put("Undefined");
      case Kind::none: return put("None");
      case Kind::boolean: return put(value.truthy() ? "True" : "False");
      case Kind::integer: return put(format("{}", value.integer));
      case Kind::real: return repr_real(value.real);
      case Kind::string:
        return value.markup ? repr_items("Markup(", std::array{text(value.text)}, ")") : repr_string(value.text);
      case Kind::tuple: return repr_items("(", value.items, value.items.size() == 1 ? ",)" : ")");
      case Kind::list: return repr_items("[", value.items, "]");
      case Kind::range: value.is_not("printable; make it a list");
      case Kind::dict_keys:
      case Kind::dict_values:
      case Kind::dict_items: return repr_items(format("{}([", value.type_name()), value.items, "])");
      case Kind::dict: return repr_dict("{", *value.dict, "}");
      case Kind::name_space: return repr_dict("<Namespace {", *value.dict, "}>");
      default: return put(format("<{}>", value.type_name()));
    }
  }

  void json(const Value& value, const JsonStyle& style, int depth) {
    const Heap::Level level(heap_);
    switch (value.kind) {
      case Kind::none: return put("null");
      case Kind::boolean: return put(value.truthy() ? "true" : "false");
      case Kind::integer: return repr(value);
      case Kind::real:
        if (std::isfinite(value.real)) return repr(value);
        return put(std::isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
      case Kind::string:
        return quoted(value.text, "\"", [&](char32_t code) { return json_escape(code, style.ensure_ascii); });
      case Kind::list:
      case Kind::tuple:
        return json_container("[]", value.items, style, depth,
                              [&](const Value& item) { json(item, style, depth + 1); });
      case Kind::dict: return json_object(*value.dict, style, depth);
      default: value.is_not("JSON serializable");
    }
  }

 private:
  void put(std::string_view more) { heap_.append(out_, more); }

  // `escape` spells a character outside printable ASCII, or returns nothing to keep it.
  template <typename Escape>
  void quoted(std::string_view string, std::string_view quote, Escape escape) {
    const auto is_plain = [&](char byte) { return byte >= ' ' && byte <= '~' && byte != '\\' && byte != quote[0]; };
    heap_.spend_on(string);
    put(quote);
    while (true) {
      const size_t plain = std::find_if_not(string.begin(), string.end(), is_plain) - string.begin();
      put(string.substr(0, plain));
      string.remove_prefix(plain);
      if (string.empty()) break;
      const utf8::Character character = utf8::first(string);
      if (const size_t index = std::string_view("\n\r\t\\\"'").find(string[0]); index != std::string_view::npos) {
        put(std::string_view(R"(\n\r\t\\\"\')").substr(2 * index, 2));
      } else {
        const std::string escaped = escape(character.code);
        put(escaped.empty() ? string.substr(0, character.size) : escaped);
      }
      string.remove_prefix(character.size);
    }
    put(quote);
  }

  void repr_real(double number) {
    const std::string shortest = std::isnan(number) ? "nan" : format("{}", number);
    put(shortest);
    if (shortest.find_first_of(".en") == std::string::npos) put(".0");
  }

  void repr_string(std::string_view string) {
    const auto has = [&](char quote) { return string.find(quote) != std::string_view::npos; };
    quoted(string, has('\'') && !has('"') ? "\"" : "'", repr_escape);
  }

  void repr_items(std::string_view open, Items items, std::string_view close) {
    put(open);
    for (const Value& item : items) {
      if (&item != items.data()) put(", ");
      repr(item);
    }
    put(close);
  }

  void repr_dict(std::string_view open, const Dict& dict, std::string_view close) {
    put(open);
    for (const Entry& entry : dict.entries) {
      if (&entry != dict.entries.data()) put(", ");
      repr(entry.key);
      put(": ");
      repr(entry.value);
    }
    put(close);
  }

  template <typename T, typename Print>
  void json_container(std::string_view brackets, std::span<const T> items, const JsonStyle& style, int depth,
                      Print print) {
    const auto new_line = [&](int levels) {
      if (!style.indent || items.empty()) return;
      put("\n");
      heap_.spend(levels);
      for (int i = 0; i < levels; ++i) put(*style.indent);
    };
    put(brackets.substr(0, 1));
    for (const T& item : items) {
      if (&item != items.data()) put(style.item_separator);
      new_line(depth + 1);
      print(item);
    }
    new_line(depth);
    put(brackets.substr(1));
  }

  void json_object(const Dict& dict, const JsonStyle& style, int depth) {
    std::vector<Entry> sorted;
    if (style.sort_keys) {
      sorted = dict.entries;
      std::stable_sort(sorted.begin(), sorted.end(),
                       [&](const Entry& a, const Entry& b) { return std::is_lt(compare(heap_, a.key, b.key)); });
    }
    json_container<Entry>("{}", style.sort_keys ? sorted : dict.entries, style, depth, [&](const Entry& entry) {
      const bool needs_quotes = entry.key.is_number() || entry.key.is(Kind::none);
      json(text(needs_quotes ? to_json(heap_, entry.key, style) : entry.key.as_text()), style, depth);
      put(style.key_separator);
      json(entry.value, style, depth + 1);
    });
  }

  Heap& heap_;
  std::string out_;
};

}  // namespace

std::string_view to_string(Heap& heap, const Value& value) {
  if (value.is(Kind::absent)) value.is_not("given");
  return value.is(Kind::string) ? value.text : value.is(Kind::undefined) ? "" : to_repr(heap, value);
}

std::string_view to_repr(Heap& heap, const Value& value) {
  Printer printer(heap);
  printer.repr(value);
  return printer.result();
}

std::string_view to_json(Heap& heap, const Value& value, const JsonStyle& style) {
  Printer printer(heap);
  printer.json(value, style, 0);
  return printer.result();
}

}  // namespace sluice::jinja
