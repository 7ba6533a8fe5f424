#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "text/subword/model.h"
#include "text/subword/prefix_filter.h"

namespace sluice::subword {

// The most probable segmentation under a unigram language model (Kudo, 2018), found by Viterbi's algorithm.
class Unigram final : public Model {
 public:
  // `scores` are log probabilities, by token. One `unknown` stands for a run of characters that no token covers.
  Unigram(const Vocabulary& vocabulary, std::vector<double> scores, std::optional<Token> unknown);

  OnPiece encoder(std::vector<Token>& tokens) const override;

 private:
  // The best path that ends at a byte, by its last token.
  struct Path {
    double score = 0;
    Token token = -1;
    uint32_t size = 0;
  };

  void search(std::string_view word, std::vector<Path>& best) const;

  const Vocabulary& vocabulary_;
  PrefixFilter prefixes_;
  std::vector<double> scores_;
  std::optional<Token> unknown_;
  double unknown_score_;
};

}  // namespace sluice::subword
