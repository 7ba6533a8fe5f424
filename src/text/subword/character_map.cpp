#include "text/subword/character_map.h"

#include <cstring>

#include "base/error.h"
#include "text/subword/unicode.h"
#include "text/utf8.h"

namespace sluice::subword {
namespace {

constexpr uint32_t kIsValue = 1U << 31, kHasLeaf = 1 << 8, kLongOffset = 1 << 9;

uint32_t offset_of(uint32_t unit) { return unit >> 10 << ((unit & kLongOffset) != 0 ? 8 : 0); }

}  // namespace

CharacterMap::CharacterMap(std::string_view blob) {
  uint32_t size = 0;
  if (blob.size() >= sizeof size) memcpy(&size, blob.data(), sizeof size);
  if (size < sizeof(uint32_t) || size > blob.size() - sizeof size) fail("precompiled_charsmap is cut short");
  units_.resize(size / sizeof(uint32_t));
  memcpy(units_.data(), blob.data() + sizeof size, units_.size() * sizeof(uint32_t));
  replacements_ = blob.substr(sizeof size + size);
  if (utf8::valid_prefix(replacements_) < replacements_.size()) fail("precompiled_charsmap is not UTF-8");
  for (int code = ' '; code < 0x7F; ++code) plain_[code] = !replacement(std::string(1, static_cast<char>(code)));
}

// That of the shortest rule at the start of `text`.
std::optional<std::string_view> CharacterMap::replacement(std::string_view text) const {
  uint32_t at = offset_of(units_[0]);
  for (const char character : text) {
    const auto byte = static_cast<uint8_t>(character);
    at ^= byte;
    if (byte == 0 || at >= units_.size() || (units_[at] & (kIsValue | 0xFF)) != byte) break;
    const bool ends = (units_[at] & kHasLeaf) != 0;
    at ^= offset_of(units_[at]);
    if (!ends) continue;
    const size_t start = at < units_.size() ? units_[at] & ~kIsValue : SIZE_MAX;
    if (start >= replacements_.size() || utf8::is_continuation(replacements_[start])) break;
    return replacements_.c_str() + start;
  }
  return std::nullopt;
}

// SentencePiece takes the longest rule anywhere. `tokenizers` replaces a grapheme of under six bytes whole, and a
// longer one character by character.
std::string CharacterMap::operator()(std::string_view text) const {
  constexpr size_t kLongGrapheme = 6;
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    size_t plain = 0;
    while (plain + 1 < text.size() && plain_[static_cast<uint8_t>(text[plain])] && utf8::is_ascii(text[plain + 1])) {
      ++plain;
    }
    result += text.substr(0, plain);
    text.remove_prefix(plain);

    std::string_view grapheme = text.substr(0, grapheme_size(text));
    text.remove_prefix(grapheme.size());
    if (const auto whole = grapheme.size() < kLongGrapheme ? replacement(grapheme) : std::nullopt) {
      result += *whole;
      continue;
    }
    while (!grapheme.empty()) {
      const std::string_view character = grapheme.substr(0, utf8::first(grapheme).size);
      result += replacement(character).value_or(character);
      grapheme.remove_prefix(character.size());
    }
  }
  return result;
}

}  // namespace sluice::subword
