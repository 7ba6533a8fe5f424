#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "text/subword/model.h"
#include "text/subword/vocabulary.h"

namespace sluice::subword {

// Byte-pair encoding (Sennrich, Haddow and Birch, 2016), in time n log n. Merging starts from bytes, or for
// SentencePiece from the characters that have a token. Bytes without one are dropped.
class Merger final : public Model {
 public:
  static constexpr uint32_t kNoRank = UINT32_MAX;

  // The lowest rank goes first, and of equal ranks the leftmost.
  struct Merge {
    Token left = 0, right = 0, joined = 0;
    uint32_t rank = kNoRank;
  };

  // With `ignore_merges`, a word that the vocabulary has is always one token.
  Merger(const Vocabulary& vocabulary, std::span<const Merge> merges, bool ignore_merges);

  OnPiece encoder(std::vector<Token>& tokens) const override;

  bool has_every_byte() const;

 private:
  struct Scratch {
    struct Symbol {
      Token token;
      int32_t previous, next;
      uint32_t rank;  // of the merge with the next symbol
      Token joined;
    };

    // A word whose tokens are in the output already.
    struct Seen {
      size_t hash = 0;
      uint32_t first = 0, count = 0;
    };

    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;  // rank, then position
    std::vector<Seen> seen;       // by hash
  };

  size_t slot_of(Token left, Token right) const;
  const Merge* find(Token left, Token right) const;
  void encode(std::string_view word, Scratch& scratch, std::vector<Token>& tokens) const;
  bool spells(std::span<const Token> tokens, std::string_view word) const;
  void merge(std::string_view word, Scratch& scratch, std::vector<Token>& tokens) const;

  const Vocabulary* vocabulary_;
  std::vector<Merge> slots_;     // open addressing
  std::vector<bool> may_merge_;  // a Bloom filter of the pairs, which spares most of them a miss of the cache
  std::array<Token, 256> byte_tokens_{};
  std::array<bool, 256> joins_space_{};  // whether some token has this byte before a space
  bool ignore_merges_;
  // Whether merging a token's bytes was seen to give that token. Most words then cost one lookup.
  mutable std::vector<std::atomic<bool>> merges_to_itself_;
};

// SentencePiece and tiktoken keep no merges: any two tokens join if they make a token, the highest score first.
std::vector<Merger::Merge> merges_by_score(const Vocabulary& vocabulary, std::span<const double> scores);

}  // namespace sluice::subword
