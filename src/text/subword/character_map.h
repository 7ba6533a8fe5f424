#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::subword {

// SentencePiece's precompiled normalisation rules: a double-array trie (Darts-clone) of texts, and their replacements.
class CharacterMap {
 public:
  // Throws Error unless `blob` is the trie's size, the trie, and strings that each end in a zero.
  explicit CharacterMap(std::string_view blob);

  std::string operator()(std::string_view text) const;

 private:
  std::optional<std::string_view> replacement(std::string_view text) const;

  std::vector<uint32_t> units_;
  std::string replacements_;
  std::array<bool, 256> plain_{};  // the ASCII characters that no rule changes
};

}  // namespace sluice::subword
