#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/portable.h"

namespace sluice {

struct EncodeOptions {
  bool add_special_tokens = true;
  std::optional<int> max_tokens;  // with the special ones; of two texts the longer is cut first
  bool truncate_left = false;
};

struct Encoding {
  std::vector<Token> tokens;
  std::vector<int> types;  // BERT's token_type_ids
};

// A tokenizer.json with a BPE, WordPiece or Unigram model, which gives the ids of the `tokenizers` library. Safe to
// share between threads.
class Tokenizer {
 public:
  explicit Tokenizer(const std::filesystem::path& tokenizer_json);
  Tokenizer(std::string_view json, std::string_view file);  // `file` is what errors call it
  Tokenizer(Tokenizer&&) noexcept;
  ~Tokenizer();

  // `add_special_tokens` applies the post-processor, which may add a BOS. Throws Error on text that is not UTF-8.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens) const;

  // One text or a pair. Also throws Error if the special tokens alone exceed `max_tokens`.
  Encoding encode(std::string_view text, std::optional<std::string_view> second, const EncodeOptions& options) const;

  // Bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const Token> tokens, bool skip_special_tokens) const;

  // A token's bytes, which need not be whole characters. Empty for an id that has no token.
  std::string_view bytes(Token token) const;

  bool is_special(Token token) const;
  std::optional<Token> find(std::string_view bytes) const;
  int size() const;

 private:
  friend class Detokenizer;

  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

// Turns tokens into text one at a time. The pieces are valid UTF-8 and join to Tokenizer::decode's result.
class Detokenizer {
 public:
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens);

  std::string push(Token token);
  std::string finish();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  bool is_first_ = true;
  std::string pending_;  // the start of an unfinished character
};

}  // namespace sluice
