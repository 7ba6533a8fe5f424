#include "text/jinja/formatting.h"

#include <algorithm>
#include <string>

#include "base/error.h"
#include "text/jinja/containers.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace sluice::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// Removes and returns the first `count` bytes, or all.
std::string_view take(std::string_view& string, size_t count) {
  const std::string_view taken = string.substr(0, count);
  string.remove_prefix(taken.size());
  return taken;
}

// Python's format(value, specification), whose mini-language fmt shares.
std::string_view format_value(Heap& heap, const Value& value, std::string_view specification) {
  constexpr int kMostDigits = 4;
  if (specification.empty()) return to_string(heap, value);
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  if (std::search_n(specification.begin(), specification.end(), kMostDigits + 1, true,
                    [&](char c, bool) { return is_digit(c); }) != specification.end()) {
    fail("a format's width or precision has more than {} digits", kMostDigits);
  }
  const std::string pattern = format("{{:{}}}", specification);
  const auto formatted = [&](const auto& argument) {
    try {
      return heap.text(format_erased(pattern, fmt::make_format_args(argument))).text;
    } catch (const Error&) {
      throw;
    } catch (const std::runtime_error&) {
      fail("the format '{}' is not supported for {}", specification, value.type_name());
    }
  };
  const bool wants_real = std::string_view("eEfFgG").find(specification.back()) != kNowhere;
  if (wants_real || value.is(Kind::real)) return formatted(value.as_real());
  return value.is_integral() ? formatted(value.integer) : formatted(value.as_text());
}

// One conversion of the % operator: `options` is what stands between the sign and its `type`.
std::string_view convert(Heap& heap, Value value, std::string_view options, char type) {
  const std::string_view flags = take(options, options.find_first_not_of("-+ 0#"));
  const auto flag = [&](std::string_view name) { return flags.find(name) != kNowhere ? name : ""; };
  const bool left = !flag("-").empty();
  if (type == 's' || type == 'r') {
    const Value string = text(type == 's' ? to_string(heap, value) : to_repr(heap, value));
    return format_value(heap, string, format("{}{}", left ? '<' : '>', options));
  }
  if (type == 'i') type = 'd';
  if (type == 'd' && value.is(Kind::real)) value = truncate(value.real);
  return format_value(heap, value,
                      format("{}{}{}{}{}{}", left ? "<" : "", flag("+").empty() ? flag(" ") : "+", flag("#"),
                             left ? "" : flag("0"), options, type));
}

}  // namespace

Value format_percent(Heap& heap, std::string_view pattern, const Value& arguments) {
  heap.spend_on(pattern);
  Items remaining = arguments.is(Kind::tuple) ? arguments.items : Items(&arguments, 1);
  std::string result;
  while (true) {
    heap.append(result, take(pattern, pattern.find('%')));
    if (take(pattern, 1).empty()) break;
    if (pattern.starts_with('%')) {
      result += take(pattern, 1);
      continue;
    }
    const Value* value = remaining.empty() ? nullptr : remaining.data();
    if (pattern.starts_with('(')) {
      if (!arguments.is(Kind::dict)) arguments.is_not("a mapping");
      value = lookup(heap, *arguments.dict, text(take(pattern, pattern.find(')')).substr(1)));
      take(pattern, 1);
    } else if (value != nullptr) {
      remaining = remaining.subspan(1);
    }
    const std::string_view options = take(pattern, pattern.find_first_not_of("-+ #.0123456789"));
    if (value == nullptr || pattern.empty()) fail("a % format is incomplete or lacks an argument");
    heap.append(result, convert(heap, *value, options, take(pattern, 1)[0]));
  }
  if (!remaining.empty() && !arguments.is(Kind::dict)) fail("a % format has too many arguments");
  return heap.text(result);
}

Value format_braces(Heap& heap, std::string_view pattern, const Arguments& arguments) {
  heap.spend_on(pattern);
  std::string result;
  for (Integer next = 0;;) {
    heap.append(result, take(pattern, pattern.find_first_of("{}")));
    const std::string_view brace = take(pattern, 1);
    if (brace.empty()) break;
    if (pattern.starts_with(brace)) {
      result += take(pattern, 1);
      continue;
    }
    std::string_view field = take(pattern, pattern.find_first_of("{}"));
    if (brace == "}" || take(pattern, 1) != "}") fail("a format string has an unmatched or nested brace");
    const std::string_view name = take(field, field.find_first_of("!:"));
    const std::string_view conversion = take(field, field.find(':'));
    take(field, 1);
    const std::optional<Integer> position = name.empty() ? next++ : parse_integer(name, 10);
    heap.spend(1 + arguments.named.size());
    Value value = position ? arguments.at(static_cast<size_t>(*position)) : arguments.find(name);
    if (value.is(Kind::absent)) fail("the format field '{}' has no argument", name);
    if (conversion == "!s" || conversion == "!r") {
      value = text(conversion == "!s" ? to_string(heap, value) : to_repr(heap, value));
    } else if (!conversion.empty()) {
      fail("the conversion '{}' is not supported", conversion);
    }
    heap.append(result, format_value(heap, value, field));
  }
  return heap.text(result);
}

}  // namespace sluice::jinja
