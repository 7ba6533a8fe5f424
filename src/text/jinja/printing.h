#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/heap.h"

namespace sluice::jinja {

// Python's str and repr.
std::string_view to_string(Heap& heap, const Value& value);
std::string_view to_repr(Heap& heap, const Value& value);

struct JsonStyle {
  bool ensure_ascii;
  bool sort_keys;
  std::optional<std::string_view> indent;
  std::string_view item_separator, key_separator;
};

// Python's json.dumps.
std::string_view to_json(Heap& heap, const Value& value, const JsonStyle& style);

}  // namespace sluice::jinja
