#include "text/bpe/vocabulary.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "text/utf8.h"

namespace sluice::bpe {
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

bool append_unspelled(std::string& bytes, std::string_view spelling) {
  while (!spelling.empty()) {
    const char32_t code = utf8::take(spelling);
    if (code >= kByteOfCharacter.size() || kByteOfCharacter[code] < 0) return false;
    bytes += static_cast<char>(kByteOfCharacter[code]);
  }
  return true;
}

bool Vocabulary::define(Token token, std::string_view spelling) {
  if (token < 0 || token >= kMaxTokens) fail("the token id {} is outside 0 to {}", token, kMaxTokens - 1);
  const size_t start = pool_.size();
  const bool in_alphabet = append_unspelled(pool_, spelling);
  if (!in_alphabet) pool_.replace(start, std::string::npos, spelling);
  if (token >= size()) extents_.resize(token + 1);
  extents_[token] = {static_cast<uint32_t>(start), static_cast<uint32_t>(pool_.size() - start)};
  return in_alphabet;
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

}  // namespace sluice::bpe
