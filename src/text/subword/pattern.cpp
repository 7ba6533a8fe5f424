#include "text/subword/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "text/subword/unicode.h"
#include "text/utf8.h"

namespace sluice::subword {
namespace {

// The members of Oniguruma's \w. Outside a class it also has Latin-1's superscripts and fractions.
constexpr std::string_view kWord = R"(\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\x{24B6}-\x{24E9})"
                                   R"(\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189})";
constexpr std::string_view kLatin1Numbers = R"(\xB2\xB3\xB9\xBC-\xBE)";

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

[[noreturn]] void refuse(std::string_view syntax) { fail("\"{}\" in a pattern is not supported", syntax); }

// Removes the next unit of a pattern: an escape with its braces, or one byte.
std::string_view take_unit(std::string_view& pattern) {
  size_t size = pattern.size() >= 2 && pattern[0] == '\\' ? 2 : 1;
  if (size == 2 && std::string_view("pPx").find(pattern[1]) != std::string_view::npos && pattern.substr(2, 1) == "{") {
    size = std::min(pattern.find('}'), pattern.size() - 1) + 1;
  }
  return std::exchange(pattern, pattern.substr(size)).substr(0, size);
}

std::string translated(std::string_view unit, bool in_class) {
  if (unit == R"(\s)") return R"(\p{White_Space})";
  if (unit == R"(\S)") return R"(\P{White_Space})";
  if (unit == R"(\p{Han})") return R"(\p{sc:Han})";
  if (unit.size() != 2 || std::string_view("wWbBhH").find(unit[1]) == std::string_view::npos) return std::string(unit);
  if (unit == R"(\w)" && in_class) return std::string(kWord);
  std::string word = sluice::format("[{}{}]", kWord, kLatin1Numbers);
  if (unit == R"(\w)") return word;
  if (unit == R"(\b)" && !in_class) return sluice::format("(?:(?<={0})(?!{0})|(?<!{0})(?={0}))", word);
  refuse(unit);
}

// The general categories that `members`, which must all be such categories, leave out.
std::string other_categories(const std::vector<std::string>& members) {
  static constexpr std::array kCategories{"Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S", "Z", "C"};
  std::string others;
  size_t found = std::ranges::count(members, R"(\p{L})");
  const bool has_letters = found > 0;
  for (const std::string_view name : kCategories) {
    const std::string unit = sluice::format("\\p{{{}}}", name);
    const size_t count = std::ranges::count(members, unit);
    found += count;
    if (count == 0 && !(has_letters && name[0] == 'L')) others += unit;
  }
  if (found != members.size()) refuse("&&");
  return others;
}

// Removes a class, whose "[" is gone already. PCRE2 10.42 has no set operations, so [A&&[^B]] becomes the class that
// excludes B and all but A. A lookahead would do as well, but would take stack for each character of a word.
std::string take_class(std::string_view& pattern) {
  std::vector<std::string> members;
  while (!pattern.empty() && pattern[0] != ']') {
    if (pattern.starts_with("&&[^")) {
      pattern.remove_prefix(4);
      const std::string excluded = take_class(pattern);
      if (!pattern.starts_with(']') || excluded.starts_with("[^")) refuse("&&");
      pattern.remove_prefix(1);
      return "[^" + other_categories(members) + excluded.substr(1);
    }
    if (pattern[0] == '[' || pattern.starts_with("&&")) refuse(pattern.substr(0, 2));
    members.push_back(translated(take_unit(pattern), true));
  }
  return "[" + join(members, "") + std::string(pattern.empty() ? "" : take_unit(pattern));
}

std::string from_oniguruma(std::string_view pattern) {
  std::string result;
  while (!pattern.empty()) {
    if (pattern.starts_with("}+")) refuse("}+");
    const std::string_view unit = take_unit(pattern);
    result += unit == "[" ? take_class(pattern) : translated(unit, false);
  }
  return result;
}

}  // namespace

Pattern::Pattern(std::string_view source, bool literal) {
  const std::string own = literal ? std::string(source) : from_oniguruma(source);
  const uint32_t flags = PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(own.data()), own.size(), flags, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("the pattern \"{}\" is not supported: {}", source, describe(error));
  compiled_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;
}

Pattern Pattern::of(const Json& step) {
  const bool literal = step.at("pattern").contains("String");
  return Pattern(step.at("pattern").at(literal ? "String" : "Regex").get<std::string>(), literal);
}

Pattern::Search::Search(const Pattern& pattern, std::string_view text)
    : pattern_(pattern),
      match_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free),
      text_(with_stand_ins(text, storage_)) {}

std::optional<Pattern::Match> Pattern::Search::next() {
  while (from_ < text_.size()) {
    // For a word, the checks of pcre2_match take half as long as the search.
    const int status = (pattern_.compiled_ ? pcre2_jit_match : pcre2_match)(
        pattern_.code_.get(), reinterpret_cast<PCRE2_SPTR>(text_.data()), text_.size(), from_, PCRE2_NO_UTF_CHECK,
        match_.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail("the tokenizer cannot split this text: {}", describe(status));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match_.get());
    const Match match{bounds[0], bounds[1]};
    const bool empty = match.begin == match.end;
    from_ = match.end + (empty && match.end < text_.size() ? utf8::first(text_.substr(match.end)).size : 0);
    if (std::exchange(last_end_, match.end) != match.end || !empty) return match;
  }
  return std::nullopt;
}

}  // namespace sluice::subword
