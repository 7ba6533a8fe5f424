#include "text/subword/vocabulary.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "base/error.h"
#include "text/utf8.h"

namespace sluice::subword {
namespace {

constexpr Token kMaxTokens = 1 << 24;

// Printable Latin-1 stands for itself, and the other 68 bytes follow it in order.
constexpr auto kByteOfCharacter = [] {
  std::array<int16_t, 256 + 68> bytes{};
  size_t next = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[byte] = -1;
    bytes[printable ? byte : next++] = byte;
  }
  return bytes;
}();

uint64_t head_of(std::string_view bytes) {
  uint64_t head = 0;
  for (const char byte : bytes.substr(0, sizeof head)) head = head << 8 | static_cast<uint8_t>(byte);
  return head;
}

}  // namespace

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  result.reserve(text.size());
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result += text;
}

std::optional<char> fallback_byte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || spelling.back() != '>') return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5]) return std::nullopt;
  return static_cast<char>(byte);
}

bool append_unspelled(std::string& bytes, std::string_view spelling, Alphabet alphabet) {
  if (alphabet == Alphabet::plain) {
    bytes += spelling;
    return true;
  }
  if (alphabet == Alphabet::sentence_piece) {
    const std::optional<char> byte = fallback_byte(spelling);
    bytes += byte ? std::string(1, *byte) : replaced(spelling, kSpaceMark, " ");
    return spelling.find(' ') == std::string_view::npos;
  }
  while (!spelling.empty()) {
    const char32_t code = utf8::take(spelling);
    if (code >= kByteOfCharacter.size() || kByteOfCharacter[code] < 0) return false;
    bytes += static_cast<char>(kByteOfCharacter[code]);
  }
  return true;
}

bool Vocabulary::define(Token token, std::string_view spelling) {
  const size_t start = pool_.size();
  const bool in_alphabet = append_unspelled(pool_, spelling, alphabet_);
  if (!in_alphabet && alphabet_ == Alphabet::byte_level) pool_.replace(start, std::string::npos, spelling);
  close(token, start);
  return in_alphabet;
}

void Vocabulary::define_bytes(Token token, std::string_view bytes) {
  pool_ += bytes;
  close(token, pool_.size() - bytes.size());
}

// Gives `token` the end of the pool.
void Vocabulary::close(Token token, size_t start) {
  if (token < 0 || token >= kMaxTokens) fail("the token id {} is outside 0 to {}", token, kMaxTokens - 1);
  if (token >= size()) extents_.resize(token + 1);
  extents_[token] = {static_cast<uint32_t>(start), static_cast<uint32_t>(pool_.size() - start)};
}

void Vocabulary::index(const std::vector<Token>& tokens) {
  slots_.assign(std::bit_ceil(tokens.size() * 3 / 2 + 1), {});
  for (const Token token : tokens) {
    const std::string_view key = bytes(token);
    slots_[slot_of(key)] = {head_of(key), static_cast<uint32_t>(key.size()), token};
  }
}

size_t Vocabulary::slot_of(std::string_view key) const {
  const uint64_t head = head_of(key);
  const bool is_short = key.size() <= sizeof head;
  const size_t mask = slots_.size() - 1;
  for (size_t at = is_short ? random_bits(head, key.size()) : std::hash<std::string_view>{}(key);; ++at) {
    const Slot& slot = slots_[at & mask];
    if (slot.token < 0 || (slot.head == head && slot.size == key.size() && (is_short || bytes(slot.token) == key))) {
      return at & mask;
    }
  }
}

std::optional<Token> Vocabulary::find(std::string_view bytes) const {
  const Token token = slots_[slot_of(bytes)].token;
  return token < 0 ? std::nullopt : std::optional(token);
}

std::string_view Vocabulary::bytes(Token token) const {
  if (token < 0 || token >= size()) return {};
  return {pool_.data() + extents_[token].start, extents_[token].size};
}

}  // namespace sluice::subword
