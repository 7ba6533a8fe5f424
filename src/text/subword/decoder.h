#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "text/subword/vocabulary.h"

namespace sluice::subword {

// The "decoder" of a tokenizer.json. Most of its work is done once, when the Vocabulary reads its alphabet.
struct Decoder {
  Decoder() = default;
  explicit Decoder(const Json& component);

  // Appends a token's bytes, as they stand in a text.
  void append(std::string& text, std::string_view bytes, bool is_first) const;

  Alphabet alphabet = Alphabet::byte_level;
  bool strips_first_space = false;
  std::string continuation;  // WordPiece's
  bool closes_up = false;    // whether WordPiece puts no space before punctuation and contractions
};

}  // namespace sluice::subword
