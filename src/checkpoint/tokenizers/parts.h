#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/portable.h"

// Tokenizers that come in another form are translated to a tokenizer.json, so that the text layer reads one format.
namespace sluice::tokenizers {

struct Piece {
  enum class Role : uint8_t { absent, ordinary, added, special };

  std::string spelling;
  Role role = Role::ordinary;
  double score = 0;
  bool lstrip = false, rstrip = false;
};

struct Parts {
  Json normalizer, pre_tokenizer, decoder;
  Json model = Json::object();           // without its vocabulary and merges
  std::vector<Piece> pieces;             // by id
  bool scored = false;                   // the scores take the place of merges
  std::vector<std::string_view> merges;  // "left right"
  std::optional<Token> first, last;      // around a text
  bool is_encoder = false;
};

// Byte-level BPE, as the release of this name splits its text. The names are those of GGUF's tokenizer.ggml.pre.
std::optional<Parts> byte_level(std::string_view name);
std::vector<std::string> byte_level_names();

// Which texts start with a space: none, the first unless it has one, or each between special tokens.
enum class Prefix { none, first, each };

Parts sentence_piece_bpe(Prefix prefix);
Parts unigram(std::string_view character_map, bool prefix_space, bool collapses_spaces, Token unknown);
Parts word_piece(bool lowercase, bool strip_accents, bool isolate_ideographs, std::string_view unknown);

std::string to_json(const Parts& parts);

}  // namespace sluice::tokenizers
