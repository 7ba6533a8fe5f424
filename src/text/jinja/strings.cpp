#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/utf8.h"

namespace sluice::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

void append_lower(std::string& result, char32_t code, bool ends_word) {
  if (code == U'İ') {
    result += "i\u0307";
  } else {
    utf8::append(result, code == U'Σ' && ends_word ? U'ς' : utf8proc_tolower(static_cast<int32_t>(code)));
  }
}

// A letter such as ß has no capital, and is spelled out as its case folding is.
void append_upper(std::string& result, char32_t code, bool title) {
  std::array<int32_t, 4> parts{static_cast<int32_t>(code)};
  const bool is_capital = utf8proc_category(parts[0]) == UTF8PROC_CATEGORY_LU;
  const auto count =
      is_capital ? 1 : utf8proc_decompose_char(parts[0], parts.data(), parts.size(), UTF8PROC_CASEFOLD, nullptr);
  if (count == 1) parts[0] = static_cast<int32_t>(code);
  utf8::append(result, title ? utf8proc_totitle(parts[0]) : utf8proc_toupper(parts[0]));
  for (int i = 1; i < count; ++i) utf8::append(result, title ? parts[i] : utf8proc_toupper(parts[i]));
}

// Drops a number's sign and underscores. True if it was negative.
bool take_sign(std::string& digits) {
  std::erase(digits, '_');
  const bool negative = digits.starts_with('-');
  if (negative || digits.starts_with('+')) digits.erase(0, 1);
  return negative;
}

}  // namespace

bool is_space(char32_t code) { return utf8::is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

bool is_cased(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

std::string_view strip(Heap& heap, std::string_view string, Sides sides, const Value& characters) {
  const auto strips = [&](char32_t code) {
    heap.spend(1);
    if (!characters.is_given()) return is_space(code);
    std::string character;
    utf8::append(character, code);
    return search(heap, characters.as_text(), character) != kNowhere;
  };
  if (sides != Sides::right) string = utf8::strip_left(string, strips);
  return sides == Sides::left ? string : utf8::strip_right(string, strips);
}

size_t offset_of(Heap& heap, std::string_view string, int64_t index) {
  std::string_view rest = string;
  for (int64_t i = 0; i < std::abs(index) && !rest.empty(); ++i) {
    index > 0 ? rest.remove_prefix(utf8::first(rest).size) : rest.remove_suffix(utf8::last(rest).size);
  }
  heap.spend_on(string.substr(rest.size()));
  return index < 0 ? rest.size() : string.size() - rest.size();
}

size_t search(Heap& heap, std::string_view string, std::string_view part) {
  if (part.empty()) return 0;
  if (part.size() > string.size()) return kNowhere;
  const auto* found = static_cast<const char*>(memmem(string.data(), string.size(), part.data(), part.size()));
  const size_t at = found == nullptr ? kNowhere : found - string.data();
  heap.spend(1 + (std::min(at, string.size()) + part.size()) / 32);
  return at;
}

size_t search_backwards(Heap& heap, std::string_view string, std::string_view part) {
  // Ever longer tails, so that the cost follows the distance from the end.
  for (size_t size = 2 * part.size() + 64;; size *= 2) {
    const std::string tail(string.rbegin(), string.rbegin() + static_cast<ptrdiff_t>(std::min(size, string.size())));
    heap.spend_on(tail);
    heap.spend_on(part);
    const size_t at = search(heap, tail, std::string(part.rbegin(), part.rend()));
    if (at != kNowhere) return string.size() - at - part.size();
    if (size >= string.size()) return kNowhere;
  }
}

Value replace(Heap& heap, std::string_view string, std::string_view old, std::string_view with, int64_t limit) {
  std::string result;
  size_t done = 0;
  for (size_t from = 0; limit != 0 && from <= string.size(); --limit) {
    const size_t gap = search(heap, string.substr(from), old);
    if (gap == kNowhere) break;
    heap.spend(1);
    heap.append(result, string.substr(done, from + gap - done));
    heap.append(result, with);
    from = done = from + gap + old.size();
    if (old.empty()) from += done < string.size() ? utf8::first(string.substr(done)).size : 1;
  }
  if (result.empty()) return text(string.substr(done));
  return heap.text(result += string.substr(done));
}

Value join(Heap& heap, Items parts, std::string_view separator) {
  heap.spend(parts.size());
  std::string result;
  for (const Value& part : parts) {
    if (&part != parts.data()) heap.append(result, separator);
    heap.append(result, to_string(heap, part));
  }
  return heap.text(result);
}

Value split_lines(Heap& heap, std::string_view string, bool keep_ends) {
  const auto is_inside_line = [](char32_t code) {
    return std::u32string_view(U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029").find(code) == kNowhere;
  };
  heap.spend(string.size());
  std::vector<Value> lines;
  while (!string.empty()) {
    const std::string_view rest = utf8::strip_left(string, is_inside_line);
    const size_t size = string.size() - rest.size();
    const size_t end = rest.empty() ? 0 : rest.starts_with("\r\n") ? 2 : utf8::first(rest).size;
    heap.claim(sizeof(Value));
    lines.push_back(text(string.substr(0, keep_ends ? size + end : size)));
    string = rest.substr(end);
  }
  return heap.sequence(lines);
}

Value change_case(Heap& heap, std::string_view string, Case to) {
  heap.spend(string.size());
  std::string result;
  for (char32_t previous = 0; !string.empty();) {
    const char32_t code = utf8::take(string);
    if (to == Case::upper || (to != Case::lower && result.empty())) {
      append_upper(result, code, to == Case::capitalized);
    } else {
      append_lower(result, code, is_cased(previous) && (string.empty() || !is_cased(utf8::first(string).code)));
    }
    previous = code;
  }
  return heap.text(result);
}

Value change_words(Heap& heap, std::string_view string, Case to, bool (*separates)(char32_t)) {
  std::string result;
  while (!string.empty()) {
    const std::string_view word = utf8::strip_left(string, separates);
    const std::string_view rest = utf8::strip_left(word, [&](char32_t code) { return !separates(code); });
    heap.append(result, string.substr(0, string.size() - word.size()));
    result += change_case(heap, word.substr(0, word.size() - rest.size()), to).text;
    string = rest;
  }
  return heap.text(result);
}

Value pad(Heap& heap, std::string_view string, int64_t width, Align align, std::string_view fill) {
  heap.spend_on(string);
  const int64_t missing = std::max<int64_t>(0, width - static_cast<int64_t>(utf8::count(string)));
  const int64_t before = align == Align::left    ? 0
                         : align == Align::right ? missing
                                                 : missing / 2 + (missing & width & 1);
  const auto filling = [&](int64_t count) { return apply(heap, Operator::multiply, text(fill), integer(count)).text; };
  return text(heap.concatenate(heap.concatenate(filling(before), string), filling(missing - before)));
}

Value escape_html(Heap& heap, const Value& value) {
  if (value.markup) return value;
  constexpr std::array<std::array<std::string_view, 2>, 5> kEntities{
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}};
  std::string_view escaped = to_string(heap, value);
  for (const auto& [character, entity] : kEntities) escaped = replace(heap, escaped, character, entity, -1).text;
  return markup(escaped);
}

std::optional<Integer> parse_integer(std::string_view digits, int base) {
  constexpr Integer kLargest = Integer{1} << 120;
  std::string clean(digits);
  const bool negative = take_sign(clean);
  const char prefix = base == 16 ? 'x' : base == 8 ? 'o' : 'b';
  if ((base == 16 || base == 8 || base == 2) && clean.size() > 2 && clean[0] == '0' && (clean[1] | 0x20) == prefix) {
    clean.erase(0, 2);
  }
  if (clean.empty() || base < 2 || base > 36) return std::nullopt;
  Integer number = 0;
  for (const char& character : clean) {
    int digit = 0;
    if (std::from_chars(&character, &character + 1, digit, base).ec != std::errc() || number > kLargest)
      return std::nullopt;
    number = number * base + digit;
  }
  return negative ? -number : number;
}

std::optional<double> parse_real(std::string_view digits) {
  std::string clean(digits);
  const bool negative = take_sign(clean);
  double number = 0;
  const std::from_chars_result result = std::from_chars(clean.data(), clean.data() + clean.size(), number);
  if (result.ec != std::errc() || result.ptr != clean.data() + clean.size() || clean[0] == '-') return std::nullopt;
  return negative ? -number : number;
}

}  // namespace sluice::jinja
