#include "text/bpe/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <string>

#include "base/error.h"
#include "text/bpe/unicode.h"
#include "text/utf8.h"

namespace sluice::bpe {
namespace {

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// The next unit of a pattern: an escape with its braces, or one byte.
std::string_view next_unit(std::string_view pattern) {
  if (pattern.size() < 2 || pattern[0] != '\\') return pattern.substr(0, 1);
  const bool braced = std::string_view("pPx").find(pattern[1]) != std::string_view::npos && pattern.substr(2, 1) == "{";
  return pattern.substr(0, braced ? std::min(pattern.find('}'), pattern.size()) + 1 : 2);
}

std::string from_oniguruma(std::string_view pattern) {
  std::string translated;
  bool in_class = false;
  while (!pattern.empty()) {
    const std::string_view unit = next_unit(pattern);
    const bool is_set_operation = in_class && (unit == "[" || pattern.starts_with("&&"));
    const bool is_repeated_count = !in_class && pattern.starts_with("}+");
    const bool is_other_class = unit.size() == 2 && std::string_view("wWbBhH").find(unit[1]) != std::string_view::npos;
    if (is_set_operation || is_repeated_count || is_other_class) {
      fail("\"{}\" in a Split pattern is not supported", pattern.substr(0, 2));
    }
    if (unit == "[" || unit == "]") in_class = unit == "[";
    translated += unit == R"(\s)"        ? R"(\p{White_Space})"
                  : unit == R"(\S)"      ? R"(\P{White_Space})"
                  : unit == R"(\p{Han})" ? R"(\p{sc:Han})"
                                         : unit;
    pattern.remove_prefix(unit.size());
  }
  return translated;
}

}  // namespace

Splitter::Splitter(std::string_view pattern, const Options& options) : options_(options) {
  const std::string source = options.literal ? std::string(pattern) : from_oniguruma(pattern);
  const uint32_t flags = PCRE2_UTF | (options.literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), flags, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code_) fail("the Split pattern \"{}\" is not supported: {}", pattern, describe(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

void Splitter::split(std::string_view text, const std::function<void(std::string_view)>& on_piece) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  std::string storage;
  const auto* subject = reinterpret_cast<PCRE2_SPTR>(with_stand_ins(text, storage).data());
  size_t done = 0;
  const auto cut = [&](size_t end, bool keep) {
    if (keep && end > done) on_piece(text.substr(done, end - done));
    done = end;
  };
  for (size_t from = 0; from < text.size();) {
    const int status = pcre2_match(code_.get(), subject, text.size(), from, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail("the tokenizer cannot split this text: {}", describe(status));
    cut(bounds[0], options_.keep_gaps);
    cut(bounds[1], options_.keep_matches);
    from = done;
    if (bounds[0] == done && done < text.size()) from += utf8::first(text.substr(done)).size;
  }
  cut(text.size(), options_.keep_gaps);
}

}  // namespace sluice::bpe
