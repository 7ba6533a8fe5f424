#pragma once

#include <string>

#include "text/subword/model.h"
#include "text/subword/prefix_filter.h"

namespace sluice::subword {

// BERT's model (Devlin et al., 2019): the longest token first, from left to right.
class WordPiece final : public Model {
 public:
  struct Options {
    Token unknown;             // for a whole word that cannot be covered, or is too long
    std::string continuation;  // starts the spelling of a token inside a word
    size_t max_characters;
  };

  WordPiece(const Vocabulary& vocabulary, Options options);

  OnPiece encoder(std::vector<Token>& tokens) const override;

 private:
  bool cover(std::string_view word, std::string& buffer, std::vector<Token>& tokens) const;

  const Vocabulary& vocabulary_;
  PrefixFilter prefixes_;
  Options options_;
};

}  // namespace sluice::subword
