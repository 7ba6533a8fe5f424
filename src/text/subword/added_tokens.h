#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/portable.h"

namespace sluice::subword {

// Tokens that are cut out of the text whole, leftmost and longest first.
class AddedTokens {
 public:
  struct Entry {
    Token id;
    bool single_word;  // only where no word character touches it
    bool lstrip;       // takes the white space before it along
    bool rstrip;
  };

  void add(std::string_view content, const Entry& entry);

  // Appends the tokens found to `tokens`, and calls `on_text` in between for each stretch of other text.
  void split(std::string_view text, std::vector<Token>& tokens,
             const std::function<void(std::string_view)>& on_text) const;

 private:
  struct Match {
    const Entry* entry = nullptr;
    size_t size = 0;
  };

  Match longest_at_start(std::string_view text) const;

  // A trie, whose root is node 0.
  std::unordered_map<uint64_t, uint32_t> children_;
  std::unordered_map<uint32_t, Entry> entries_;
  std::array<bool, 256> starts_token_{};
};

}  // namespace sluice::subword
