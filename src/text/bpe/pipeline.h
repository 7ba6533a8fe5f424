#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "text/bpe/added_tokens.h"
#include "text/bpe/merger.h"
#include "text/bpe/splitter.h"
#include "text/bpe/vocabulary.h"

namespace sluice::bpe {

// What a tokenizer.json describes, in the order in which text passes through it.
struct Pipeline {
  // Throws Error naming any component that is not supported.
  explicit Pipeline(std::string_view json);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // Which stretches of text get a kSpaceMark from Metaspace, unless they start with one.
  enum class Prepend { never, first, always };

  std::string normalize(std::string_view text) const;

  AddedTokens raw_added;
  bool nfc = false;
  bool normalizer_prepends = false, normalizer_marks_spaces = false;
  AddedTokens normalized_added;
  Prepend metaspace = Prepend::never;
  std::vector<Splitter> splitters;
  std::optional<size_t> prefix_space_stage;  // pieces get a leading space once they have passed this many splitters
  Vocabulary vocabulary;
  std::optional<Merger> merger;
  std::vector<Token> prefix, suffix;  // the post-processor's
  bool strips_first_space = false;    // the decoder

  std::unordered_map<std::string, Token> added;
  std::unordered_set<Token> special;
};

}  // namespace sluice::bpe
