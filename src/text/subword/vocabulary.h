#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/portable.h"

namespace sluice::subword {

// How a tokenizer.json spells the bytes of its tokens.
enum class Alphabet {
  byte_level,      // GPT-2's: a printable character for each byte
  sentence_piece,  // text with kSpaceMark for a space, or one byte as <0x0A>
  plain,           // the text itself
};

constexpr std::string_view kSpaceMark = "\u2581";

std::string replaced(std::string_view text, std::string_view from, std::string_view to);

// Appends the bytes that `spelling` stands for. False if it has a character from outside the alphabet.
bool append_unspelled(std::string& bytes, std::string_view spelling, Alphabet alphabet);

// The byte of a spelling such as <0x0A>.
std::optional<char> fallback_byte(std::string_view spelling);

// The bytes of each token, and the token of given bytes.
class Vocabulary {
 public:
  explicit Vocabulary(Alphabet alphabet = Alphabet::byte_level) : alphabet_(alphabet) {}

  Alphabet alphabet() const { return alphabet_; }

  // A spelling outside the alphabet stands for itself. False for such a token, which no merge or word can reach.
  bool define(Token token, std::string_view spelling);

  void define_bytes(Token token, std::string_view bytes);

  // Makes `tokens` the ones that find() knows. Of two with the same bytes it knows the later.
  void index(const std::vector<Token>& tokens);

  std::optional<Token> find(std::string_view bytes) const;
  std::string_view bytes(Token token) const;
  int size() const { return static_cast<int>(extents_.size()); }

 private:
  struct Extent {
    uint32_t start = 0, size = 0;
  };

  // The head settles most lookups without a second cache miss.
  struct Slot {
    uint64_t head = 0;
    uint32_t size = 0;
    Token token = -1;
  };

  void close(Token token, size_t start);
  size_t slot_of(std::string_view bytes) const;

  Alphabet alphabet_;
  std::string pool_;
  std::vector<Extent> extents_;
  std::vector<Slot> slots_;  // open addressing
};

}  // namespace sluice::subword
