#include "text/subword/pre_tokenizer.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "text/subword/component.h"
#include "text/subword/pattern.h"
#include "text/subword/unicode.h"
#include "text/utf8.h"

namespace sluice::subword {
namespace {

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// Digits follows Rust's standard library, which knows the numbers of Unicode 17.
constexpr std::string_view kDigitPattern = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

// What becomes of a delimiter.
enum class Behavior { isolated, removed, merged_with_previous, merged_with_next, contiguous };

Behavior behavior_of(const Json& step) {
  constexpr std::array<std::string_view, 5> kNames{"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext",
                                                   "Contiguous"};
  const std::string name = step.at("behavior");
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) unsupported("Split behavior", name);
  return static_cast<Behavior>(found - kNames.begin());
}

bool joins(Behavior behavior, bool left_delimits, bool right_delimits) {
  switch (behavior) {
    case Behavior::merged_with_previous: return !left_delimits && right_delimits;
    case Behavior::merged_with_next: return left_delimits && !right_delimits;
    case Behavior::contiguous: return left_delimits == right_delimits;
    default: return false;
  }
}

// The delimiters are the matches or, with `invert`, what lies between them.
PreTokenizer split(const Pattern& pattern, Behavior behavior = Behavior::isolated, bool invert = false) {
  return [=](std::string_view text, bool, const OnPiece& on_piece) {
    size_t start = 0, end = 0;  // of the piece that is still open
    bool delimits = false;
    const auto flush = [&] {
      if (end > start && !(delimits && behavior == Behavior::removed)) on_piece(text.substr(start, end - start));
      start = end;
    };
    const auto advance = [&](size_t to, bool matches) {
      if (!joins(behavior, delimits, matches != invert)) flush();
      end = to;
      delimits = matches != invert;
    };
    Pattern::Search search(pattern, text);
    while (const std::optional<Pattern::Match> match = search.next()) {
      if (match->begin > end) advance(match->begin, false);
      advance(match->end, true);
    }
    if (end < text.size()) advance(text.size(), false);
    flush();
  };
}

template <bool kIsolatesPunctuation>
void split_at_white_space(std::string_view text, bool, const OnPiece& on_piece) {
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const utf8::Character character = utf8::first(text.substr(at));
    const bool isolated = kIsolatesPunctuation && is_bert_punctuation(character.code);
    if (isolated || utf8::is_white_space(character.code)) {
      if (at > start) on_piece(text.substr(start, at - start));
      if (isolated) on_piece(text.substr(at, character.size));
      start = at + character.size;
    }
    at += character.size;
  }
  if (start < text.size()) on_piece(text.substr(start));
}

void prefix_space(std::string_view piece, bool, const OnPiece& on_piece) {
  piece[0] == ' ' ? on_piece(piece) : on_piece(" " + std::string(piece));
}

// The vocabulary knows kSpaceMark as a space, so this step turns marks into spaces and not the reverse.
struct Metaspace {
  bool prepends_first = false, prepends_later = false;
  bool splits = false;

  void operator()(std::string_view piece, bool starts_text, const OnPiece& on_piece) const {
    std::string text = replaced(piece, kSpaceMark, " ");
    if ((starts_text ? prepends_first : prepends_later) && text[0] != ' ') text.insert(0, " ");
    for (size_t start = 0, end = 0; start < text.size(); start = end) {
      end = splits ? std::min(text.find(' ', start + 1), text.size()) : text.size();
      on_piece(std::string_view(text).substr(start, end - start));
    }
  }
};

Metaspace read_metaspace(const Json& step) {
  if (step.value("replacement", "") != kSpaceMark) unsupported("Metaspace option", "replacement");
  const std::string scheme = step.value("add_prefix_space", true) ? step.value("prepend_scheme", "always") : "never";
  if (scheme != "never" && scheme != "first" && scheme != "always") unsupported("prepend_scheme", scheme);
  return {
      .prepends_first = scheme != "never", .prepends_later = scheme == "always", .splits = step.value("split", true)};
}

void read_step(const Json& step, std::vector<PreTokenizer>& steps) {
  const std::string type = type_of(step);
  if (type == "Split") {
    steps.push_back(split(Pattern::of(step), behavior_of(step), step.value("invert", false)));
  } else if (type == "Digits") {
    steps.push_back(split(Pattern(std::string(kDigitPattern) + (step.value("individual_digits", false) ? "" : "+"))));
  } else if (type == "WhitespaceSplit") {
    steps.emplace_back(split_at_white_space<false>);
  } else if (type == "BertPreTokenizer") {
    steps.emplace_back(split_at_white_space<true>);
  } else if (type == "Metaspace") {
    steps.emplace_back(read_metaspace(step));
  } else if (type == "ByteLevel") {
    if (step.value("add_prefix_space", true)) steps.emplace_back(prefix_space);
    if (step.value("use_regex", true)) steps.push_back(split(Pattern(kGpt2Pattern)));
  } else {
    unsupported("pre-tokenizer", type);
  }
}

}  // namespace

std::vector<PreTokenizer> read_pre_tokenizers(const Json& component, Alphabet alphabet, bool spaces_marked) {
  const std::string speller = alphabet == Alphabet::byte_level       ? "ByteLevel"
                              : alphabet == Alphabet::sentence_piece ? "Metaspace"
                                                                     : "";
  std::vector<PreTokenizer> steps;
  bool spelled = speller.empty();
  for (const Json& step : steps_of(component, "pretokenizers")) {
    const std::string type = type_of(step);
    if (spelled && !speller.empty()) unsupported("pre-tokenizer", sluice::format("{} after {}", type, speller));
    if ((type == "ByteLevel" || type == "Metaspace") && type != speller) {
      unsupported("pre-tokenizer", type + " with this decoder");
    }
    spelled |= type == speller;
    // Gemma splits at spaces once its normalizer has left none.
    if (spaces_marked && type == "Split" && step.at("pattern").value("String", "") == " " &&
        !step.value("invert", false)) {
      continue;
    }
    read_step(step, steps);
  }
  if (spelled) return steps;
  if (alphabet != Alphabet::sentence_piece || !spaces_marked) unsupported("pre-tokenizer", "without " + speller);
  steps.emplace_back(Metaspace{});
  return steps;
}

}  // namespace sluice::subword
