#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "text/subword/added_tokens.h"
#include "text/subword/decoder.h"
#include "text/subword/framing.h"
#include "text/subword/model.h"
#include "text/subword/normalizer.h"
#include "text/subword/pre_tokenizer.h"
#include "text/subword/vocabulary.h"

namespace sluice::subword {

// What a tokenizer.json describes, in the order in which text passes through it.
struct Pipeline {
  // Throws Error naming any component that is not supported.
  explicit Pipeline(std::string_view json);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // All steps before the framing. `text` is UTF-8.
  std::vector<Token> encode(std::string_view text) const;

  AddedTokens raw_added;
  Normalizer normalizer;
  AddedTokens normalized_added;
  std::vector<PreTokenizer> pre_tokenizers;
  Vocabulary vocabulary;
  std::unique_ptr<const Model> model;
  Framing framing;
  Decoder decoder;

  std::unordered_map<std::string, Token> added;
  std::unordered_set<Token> special;
};

}  // namespace sluice::subword
