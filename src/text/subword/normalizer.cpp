#include "text/subword/normalizer.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/base64.h"
#include "text/subword/character_map.h"
#include "text/subword/component.h"
#include "text/subword/pattern.h"
#include "text/subword/unicode.h"
#include "text/subword/vocabulary.h"
#include "text/utf8.h"

namespace sluice::subword {
namespace {

using Step = std::function<std::string(std::string_view)>;

// Each character gives way to the text that `edit` returns for it, if any.
template <typename Edit>
std::string edited(std::string_view text, Edit edit) {
  std::string result;
  result.reserve(text.size());
  size_t kept = 0;
  for (size_t at = 0; at < text.size();) {
    const utf8::Character character = utf8::first(text.substr(at));
    if (const std::optional<std::string> replacement = edit(character.code, text.substr(at, character.size))) {
      result.append(text.substr(kept, at - kept)).append(*replacement);
      kept = at + character.size;
    }
    at += character.size;
  }
  return result += text.substr(kept);
}

struct Bert {
  bool cleans, isolates_ideographs, strips_accents, lowercases;

  std::string operator()(std::string_view original) const {
    std::string text = edited(original, [this](char32_t code, std::string_view bytes) -> std::optional<std::string> {
      if (code >= ' ' && code < 0x7F) return std::nullopt;
      if (cleans && is_bert_control(code)) return "";
      if (cleans && utf8::is_white_space(code)) return " ";
      if (isolates_ideographs && is_bert_ideograph(code)) return std::string(" ").append(bytes).append(" ");
      return std::nullopt;
    });
    if (strips_accents) {
      text = edited(normalized(text, NormalForm::nfd), [](char32_t code, std::string_view) {
        return is_bert_accent(code) ? std::optional<std::string>("") : std::nullopt;
      });
    }
    return lowercases ? lowercased(text) : text;
  }
};

Bert read_bert(const Json& step) {
  const bool lowercases = step.value("lowercase", true);
  const Json strips = step.value("strip_accents", Json());
  return {.cleans = step.value("clean_text", true),
          .isolates_ideographs = step.value("handle_chinese_chars", true),
          .strips_accents = strips.is_null() ? lowercases : strips.get<bool>(),
          .lowercases = lowercases};
}

Step read_replace(const Json& step) {
  const std::string content = step.at("content");
  if (const std::string from = step.at("pattern").value("String", ""); !from.empty()) {
    return [=](std::string_view text) { return replaced(text, from, content); };
  }
  return [content, pattern = Pattern::of(step)](std::string_view text) {
    std::string result;
    size_t done = 0;
    Pattern::Search search(pattern, text);
    while (const std::optional<Pattern::Match> match = search.next()) {
      result.append(text.substr(done, match->begin - done)).append(content);
      done = match->end;
    }
    return result += text.substr(done);
  };
}

Step read_step(const Json& step) {
  constexpr std::array<std::string_view, 4> kForms{"NFC", "NFD", "NFKC", "NFKD"};
  const std::string type = type_of(step);
  if (const auto* name = std::ranges::find(kForms, type); name != kForms.end()) {
    return [form = static_cast<NormalForm>(name - kForms.begin())](std::string_view text) {
      return normalized(text, form);
    };
  }
  if (type == "Lowercase") return lowercased;
  if (type == "BertNormalizer") return read_bert(step);
  if (type == "Replace") return read_replace(step);
  if (type == "Precompiled") {
    return CharacterMap(from_base64(step.at("precompiled_charsmap").get<std::string>()).value_or(""));
  }
  if (type == "Prepend") {
    return [prefix = step.at("prepend").get<std::string>()](std::string_view text) {
      return text.empty() ? "" : prefix + std::string(text);
    };
  }
  if (type != "Strip") unsupported("normalizer", type);
  return [left = step.value("strip_left", true), right = step.value("strip_right", true)](std::string_view text) {
    if (left) text = utf8::strip_left(text, utf8::is_white_space);
    return std::string(right ? utf8::strip_right(text, utf8::is_white_space) : text);
  };
}

}  // namespace

Normalizer::Normalizer(const Json& component) {
  for (const Json& step : steps_of(component, "normalizers")) {
    steps_.push_back(read_step(step));
    const bool prepends_mark = type_of(step) == "Prepend" && step.at("prepend").get<std::string>() == kSpaceMark;
    marks_spaces_ = replaces(step, " ", kSpaceMark) || (marks_spaces_ && prepends_mark);
  }
}

std::string Normalizer::operator()(std::string_view text) const {
  std::string result(text);
  for (const Step& step : steps_) result = step(result);
  return result;
}

}  // namespace sluice::subword
