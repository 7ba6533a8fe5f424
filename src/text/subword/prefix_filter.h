#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/subword/vocabulary.h"

namespace sluice::subword {

// A Bloom filter of every prefix of every token. It does a trie's job of ending a search, and fits in the cache.
class PrefixFilter {
 public:
  explicit PrefixFilter(const Vocabulary& vocabulary)
      : bits_(std::bit_ceil(size_t{64} * vocabulary.size() + 2)), shift_(64 - std::countr_zero(bits_.size())) {
    for (Token token = 0; token < vocabulary.size(); ++token) {
      uint64_t hash = 0;
      for (const char byte : vocabulary.bytes(token)) bits_[extend(hash, byte)] = true;
      longest_ = std::max(longest_, vocabulary.bytes(token).size());
    }
  }

  // No token at the start of `text` is longer than this.
  size_t reach(std::string_view text) const {
    uint64_t hash = 0;
    size_t size = 0;
    while (size < std::min(text.size(), longest_) && bits_[extend(hash, text[size])]) ++size;
    return size;
  }

 private:
  size_t extend(uint64_t& hash, char byte) const {
    hash = (std::rotl(hash, 23) + static_cast<uint8_t>(byte) + 1) * 0x9E3779B97F4A7C15;
    return hash >> shift_;
  }

  std::vector<bool> bits_;
  int shift_;
  size_t longest_ = 0;
};

}  // namespace sluice::subword
