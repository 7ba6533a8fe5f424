#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace sluice::utf8 {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Character {
  enum Status { whole, unfinished, invalid };

  char32_t code;
  size_t size;  // unless whole, of the maximal subpart that one U+FFFD stands for (Unicode 3.9)
  Status status;
};

inline bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }
inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// The character at the start of `text`, which is not empty.
inline Character first(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1, Character::whole};
  if (lead < 0xC2 || lead > 0xF4) return {0xFFFD, 1, Character::invalid};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (i == text.size()) return {0xFFFD, i, Character::unfinished};
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < low || byte > high) return {0xFFFD, i, Character::invalid};
    code = code << 6 | (byte & 0x3F);
  }
  return {code, size, Character::whole};
}

// The character at the end of `text`, which is not empty.
Character last(std::string_view text);

// Removes the first character of `text`, which is not empty, and returns its code.
inline char32_t take(std::string_view& text) {
  const Character character = first(text);
  text.remove_prefix(character.size);
  return character.code;
}

void append(std::string& text, char32_t code);

size_t count(std::string_view text);

// The length of the longest prefix that is UTF-8.
size_t valid_prefix(std::string_view bytes);

// Appends `bytes` with U+FFFD for what is not UTF-8, but for an unfinished last character, which it returns.
std::string_view append_repaired(std::string& text, std::string_view bytes);

template <typename Predicate>
std::string_view strip_left(std::string_view text, Predicate strips) {
  while (!text.empty() && strips(first(text).code)) take(text);
  return text;
}

template <typename Predicate>
std::string_view strip_right(std::string_view text, Predicate strips) {
  while (!text.empty() && strips(last(text).code)) text.remove_suffix(last(text).size);
  return text;
}

// Unicode's White_Space property.
inline bool is_white_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  return code == 0x85 || code == 0xA0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028 ||
         code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000;
}

}  // namespace sluice::utf8
