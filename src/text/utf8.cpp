#include "text/utf8.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace sluice::utf8 {

Character last(std::string_view text) {
  size_t size = 1;
  while (size < std::min<size_t>(text.size(), 4) && is_continuation(text[text.size() - size])) ++size;
  const Character character = first(text.substr(text.size() - size));
  return character.size == size ? character : Character{0xFFFD, 1, Character::invalid};
}

void append(std::string& text, char32_t code) {
  const int continuations = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  const char32_t lead = continuations == 0 ? 0 : 0xFF80 >> continuations;
  text += static_cast<char>(lead | code >> (6 * continuations));
  for (int i = continuations - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

size_t count(std::string_view text) { return text.size() - std::count_if(text.begin(), text.end(), is_continuation); }

size_t valid_prefix(std::string_view bytes) {
  size_t size = 0;
  while (size < bytes.size()) {
    uint64_t eight = 0x80;
    if (bytes.size() - size >= sizeof eight) memcpy(&eight, &bytes[size], sizeof eight);
    if ((eight & 0x8080808080808080) == 0) {
      size += sizeof eight;
      continue;
    }
    const Character character = first(bytes.substr(size));
    if (character.status != Character::whole) break;
    size += character.size;
  }
  return size;
}

std::string_view append_repaired(std::string& text, std::string_view bytes) {
  while (true) {
    const size_t valid = valid_prefix(bytes);
    text += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty() || first(bytes).status == Character::unfinished) return bytes;
    text += kReplacement;
    take(bytes);
  }
}

}  // namespace sluice::utf8
