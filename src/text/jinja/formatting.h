#pragma once

#include <string_view>

#include "text/jinja/builtin.h"

namespace sluice::jinja {

// Python's `pattern % arguments`.
Value format_percent(Heap& heap, std::string_view pattern, const Value& arguments);

// Python's str.format, without nested fields.
Value format_braces(Heap& heap, std::string_view pattern, const Arguments& arguments);

}  // namespace sluice::jinja
