#pragma once

#include <span>
#include <vector>

#include "runtime/step.h"

namespace sluice {

// Adds a hash for each further whole page of `tokens`, which covers all tokens up to that page's end. These only guide
// requests to a cache: the cache itself compares tokens.
inline void extend_block_hashes(std::vector<uint64_t>& hashes, std::span<const Token> tokens, uint64_t seed = 0) {
  while ((hashes.size() + 1) * kPageTokens <= tokens.size()) {
    uint64_t hash = hashes.empty() ? seed : hashes.back();
    for (const Token token : tokens.subspan(hashes.size() * kPageTokens, kPageTokens)) hash = random_bits(hash, token);
    hashes.push_back(hash);
  }
}

}  // namespace sluice
