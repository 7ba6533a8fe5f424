#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/bpe/vocabulary.h"

namespace sluice::bpe {

// Byte-pair encoding (Sennrich, Haddow and Birch, 2016) of one word, in time n log n. Safe to share between threads.
class Merger {
 public:
  struct Merge {
    Token left, right, joined;
  };

  // What one thread reuses from word to word.
  struct Scratch {
    struct Symbol {
      Token token;
      int32_t previous, next;
      uint32_t rank;  // of the merge with the next symbol
    };

    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;  // rank, then position
  };

  // `merges` is in order of rank. With `ignore_merges`, a word that the vocabulary has is always one token.
  Merger(const Vocabulary& vocabulary, std::vector<Merge> merges, bool ignore_merges);

  // Merging starts from bytes, or for SentencePiece from the characters that have a token. Bytes without one are
  // dropped.
  void encode(std::string_view word, Scratch& scratch, std::vector<Token>& tokens) const;

  bool has_every_byte() const;

 private:
  static constexpr uint32_t kNoRank = UINT32_MAX;

  struct Slot {
    Token left = 0, right = 0;
    uint32_t rank = kNoRank;
  };

  size_t slot_of(Token left, Token right) const;
  void merge(std::string_view word, Scratch& scratch, std::vector<Token>& tokens) const;

  const Vocabulary* vocabulary_;
  std::vector<Merge> merges_;
  std::vector<Slot> slots_;  // open addressing
  std::array<Token, 256> byte_tokens_{};
  bool ignore_merges_;
  // Whether merging a token's bytes was seen to give that token. Most words then cost one lookup.
  mutable std::vector<std::atomic<bool>> merges_to_itself_;
};

}  // namespace sluice::bpe
