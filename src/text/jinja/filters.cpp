#include <algorithm>
#include <cmath>
#include <string>

#include "text/jinja/builtin.h"
#include "text/jinja/containers.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace sluice::jinja {
namespace {

std::string_view subject(const Call& call) { return to_string(call.heap, call.self); }

Value keeping_markup(const Call& call, std::string_view result) {
  return call.self.markup ? markup(result) : text(result);
}

// A string, or a number of spaces.
std::string_view indentation(Heap& heap, const Value& width) {
  return width.is(Kind::string) ? width.text : pad(heap, "", width.as_index(), Align::left, " ").text;
}

template <Case to>
Value case_filter(const Call& call) {
  return keeping_markup(call, change_case(call.heap, subject(call), to).text);
}

Value title(const Call& call) {
  return change_words(call.heap, subject(call), Case::upper_first, [](char32_t code) {
    return is_space(code) || std::u32string_view(U"-({[<").find(code) != std::u32string_view::npos;
  });
}

Value trim(const Call& call) {
  return keeping_markup(call, strip(call.heap, subject(call), Sides::both, call.arguments.bind("chars")[0]));
}

Value center(const Call& call) {
  return pad(call.heap, subject(call), call.arguments.bind("width")[0].or_else(integer(80)).as_index(), Align::center,
             " ");
}

Value replace_filter(const Call& call) {
  const auto [old, with, count] = call.arguments.bind("old", "new", "count");
  return replace(call.heap, subject(call), to_string(call.heap, old), to_string(call.heap, with),
                 count.is_given() ? count.as_index() : -1);
}

Value indent(const Call& call) {
  Heap& heap = call.heap;
  const auto [width, first, blank] = call.arguments.bind("width", "first", "blank");
  const std::string_view margin = indentation(heap, width.or_else(integer(4)));
  const Items lines = split_lines(heap, heap.concatenate(call.self.as_text(), "\n"), false).items;
  std::string result;
  for (const Value& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) result += '\n';
    if (is_first ? first.truthy() : blank.truthy() || line.truthy()) heap.append(result, margin);
    result += line.text;
  }
  return keeping_markup(call, heap.text(result).text);
}

Value truncate_filter(const Call& call) {
  Heap& heap = call.heap;
  const auto [size, kill_words, end, leeway] = call.arguments.bind("length", "killwords", "end", "leeway");
  const int64_t limit = size.or_else(integer(255)).as_index();
  const Value ending = end.or_else(text("..."));
  if (static_cast<int64_t>(length(heap, call.self)) <= limit + (leeway.is_given() ? leeway.as_index() : 5))
    return call.self;
  std::string_view kept = slice(heap, call.self, {}, integer(limit - Integer{length(heap, ending)}), {}).as_text();
  if (!kill_words.truthy()) kept = kept.substr(0, kept.rfind(' '));
  return text(heap.concatenate(kept, ending.as_text()));
}

Value format_filter(const Call& call) {
  const Value arguments = call.arguments.named.empty() ? call.heap.sequence(call.arguments.positional, Kind::tuple)
                                                       : find_global("dict")->run(call);
  return format_percent(call.heap, subject(call), arguments);
}

// transformers' filter, which unlike Jinja's leaves HTML and the order of keys alone.
Value tojson(const Call& call) {
  const auto [ascii, width, separators, sort] =
      call.arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = ascii.truthy(),
                  .sort_keys = sort.truthy(),
                  .item_separator = width.is_given() ? "," : ", ",
                  .key_separator = ": "};
  if (width.is_given()) style.indent = indentation(call.heap, width);
  if (separators.is_given()) {
    style.item_separator = item(call.heap, separators, integer(0)).as_text();
    style.key_separator = item(call.heap, separators, integer(1)).as_text();
  }
  return text(to_json(call.heap, call.self, style));
}

Value or_default(const Call& call) {
  const auto [fallback, when_false] = call.arguments.bind("default_value", "boolean");
  const bool missing = call.self.is(Kind::undefined) || (when_false.truthy() && !call.self.truthy());
  return missing ? fallback.or_else(text("")) : call.self;
}

std::optional<double> to_real(const Call& call) {
  if (call.self.is_number() || call.self.is(Kind::undefined)) return call.self.as_real();
  if (!call.self.is(Kind::string)) return std::nullopt;
  call.heap.spend_on(call.self.text);
  return parse_real(strip(call.heap, call.self.text, Sides::both));
}

Value float_filter(const Call& call) {
  const std::optional<double> number = to_real(call);
  return number ? real(*number) : call.arguments.bind("default")[0].or_else(real(0));
}

Value int_filter(const Call& call) {
  const auto [fallback, base] = call.arguments.bind("default", "base");
  if (call.self.is_integral()) return integer(call.self.integer);
  const std::optional<double> number = to_real(call);
  if (call.self.is(Kind::string)) {
    const auto radix = static_cast<int>(base.or_else(integer(10)).as_index());
    if (const auto exact = parse_integer(strip(call.heap, call.self.text, Sides::both), radix)) return integer(*exact);
  }
  return number && std::isfinite(*number) ? truncate(*number) : fallback.or_else(integer(0));
}

Value abs_filter(const Call& call) {
  const Value& number = call.self;
  return number.is_integral() ? integer(std::max(number.integer, -number.integer)) : real(std::abs(number.as_real()));
}

Value round_filter(const Call& call) {
  const auto [precision, rounding] = call.arguments.bind("precision", "method");
  const int64_t digits = std::clamp<int64_t>(precision.or_else(integer(0)).as_index(), -300, 300);
  const std::string_view method = rounding.or_else(text("common")).as_text();
  const double number = call.self.as_real();
  const double scale = std::pow(10.0, std::abs(digits));
  const auto rounded = [&](double (*round)(double)) {
    return digits < 0 ? round(number / scale) * scale : round(number * scale) / scale;
  };
  if (method == "ceil") return real(rounded([](double x) { return std::ceil(x) + 0.0; }));
  if (method == "floor") return real(rounded([](double x) { return std::floor(x); }));
  if (method != "common") fail("round's method must be common, ceil or floor");
  // Python rounds the exact decimal expansion, as printing does.
  const double result = digits < 0 ? rounded([](double x) { return std::nearbyint(x); })
                                   : parse_real(format("{:.{}f}", number, digits)).value_or(number);
  return !call.self.is_integral() ? real(result) : digits < 0 ? truncate(result) : call.self;
}

Value escape(const Call& call) { return escape_html(call.heap, call.self); }

constexpr Builtin kFilters[] = {
    {"abs", abs_filter},
    {"capitalize", case_filter<Case::capitalized>},
    {"center", center},
    {"d", or_default},
    {"default", or_default},
    {"e", escape},
    {"escape", escape},
    {"float", float_filter},
    {"format", format_filter},
    {"indent", indent},
    {"int", int_filter},
    {"lower", case_filter<Case::lower>},
    {"replace", replace_filter},
    {"round", round_filter},
    {"safe", [](const Call& call) { return markup(subject(call)); }},
    {"string", [](const Call& call) { return keeping_markup(call, subject(call)); }},
    {"title", title},
    {"tojson", tojson},
    {"trim", trim},
    {"truncate", truncate_filter},
    {"upper", case_filter<Case::upper>},
};

}  // namespace

const Builtin* find_filter(std::string_view name) {
  const Builtin* filter = find_builtin(kFilters, name);
  return filter != nullptr ? filter : find_sequence_filter(name);
}

}  // namespace sluice::jinja
