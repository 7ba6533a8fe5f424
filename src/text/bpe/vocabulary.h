#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/portable.h"

namespace sluice::bpe {

// Appends the bytes that `spelling` stands for in GPT-2's printable alphabet. False if it has another character.
bool append_unspelled(std::string& bytes, std::string_view spelling);

// The bytes of each token, and the token of given bytes.
class Vocabulary {
 public:
  // A spelling outside the alphabet stands for itself. False for such a token, which no merge or word can reach.
  bool define(Token token, std::string_view spelling);

  // Makes `tokens` the ones that find() knows.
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

  size_t slot_of(std::string_view bytes) const;

  std::string pool_;
  std::vector<Extent> extents_;
  std::vector<Slot> slots_;  // open addressing
};

}  // namespace sluice::bpe
