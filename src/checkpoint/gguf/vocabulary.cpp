#include "checkpoint/gguf/vocabulary.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/gguf/translation.h"
#include "checkpoint/tokenizers/parts.h"

namespace sluice::gguf {
namespace {

using tokenizers::Parts;
using tokenizers::Piece;
using tokenizers::Prefix;

constexpr std::string_view kSpaceMark = "\u2581";

[[noreturn]] void unsupported(const File& file, std::string_view key, const std::vector<std::string>& supported) {
  file.refuse(
      sluice::format("{} is {},", key, file.has(key) ? file.text(key) : "missing"),
      sluice::format("but Sluice reads only {}; name the original model with --tokenizer", join(supported, ", ")));
}

bool flag(const File& file, std::string_view name, bool usual) {
  return file.integer(sluice::format("tokenizer.ggml.{}", name), usual ? 1 : 0) != 0;
}

void add_pieces(const Vocabulary& vocabulary, Parts& parts) {
  constexpr std::string_view kScores = "tokenizer.ggml.scores";
  const std::vector<double> scores = parts.scored ? vocabulary.file.numbers(kScores) : std::vector<double>();
  if (parts.scored && scores.size() != vocabulary.tokens.size()) {
    vocabulary.file.refuse(kScores, "must have an entry for each token");
  }
  parts.pieces.reserve(vocabulary.tokens.size());
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const int kind = vocabulary.kinds[id];
    const Piece::Role role = kind == Vocabulary::unknown || kind == Vocabulary::control ? Piece::Role::special
                             : kind == Vocabulary::user_defined                         ? Piece::Role::added
                             : kind == Vocabulary::unused                               ? Piece::Role::absent
                                                                                        : Piece::Role::ordinary;
    parts.pieces.push_back({std::string(vocabulary.tokens[id]), role, parts.scored ? scores[id] : 0});
  }
}

void add_frame(const Vocabulary& vocabulary, Parts& parts, bool usual_first, bool usual_last) {
  if (flag(vocabulary.file, "add_bos_token", usual_first)) parts.first = vocabulary.id_of("bos");
  if (flag(vocabulary.file, "add_eos_token", usual_last)) parts.last = vocabulary.id_of("eos");
}

Parts byte_level(const Vocabulary& vocabulary) {
  constexpr std::string_view kKey = "tokenizer.ggml.pre";
  constexpr std::array<std::string_view, 6> kStartWithBos{"llama-bpe", "llama3", "llama-v3",
                                                          "falcon3",   "tekken", "pixtral"};
  const File& file = vocabulary.file;
  const std::string_view name = file.has(kKey) ? file.text(kKey) : "";
  std::optional<Parts> parts = tokenizers::byte_level(name);
  if (!parts) unsupported(file, kKey, tokenizers::byte_level_names());
  if (flag(file, "normalizer.nfc", false)) parts->normalizer = {{"type", "NFC"}};
  add_pieces(vocabulary, *parts);
  add_frame(vocabulary, *parts, std::ranges::count(kStartWithBos, name) > 0, false);
  parts->is_encoder = file.text("general.architecture") == "bert";
  if (parts->is_encoder) add_frame(vocabulary, *parts, true, true);
  // Kimi's tokenizer is tiktoken's, whose ids are its ranks; a list of merges only comes close to it.
  parts->scored = name == "kimi-k2";
  for (size_t id = 0; parts->scored && id < parts->pieces.size(); ++id)
    parts->pieces[id].score = -static_cast<double>(id);
  if (!parts->scored) parts->merges = file.texts("tokenizer.ggml.merges");
  return std::move(*parts);
}

Parts sentence_piece(const Vocabulary& vocabulary, bool scored) {
  constexpr std::string_view kScheme = "tokenizer.ggml.metaspace.prepend_scheme";
  const File& file = vocabulary.file;
  const bool first = file.has(kScheme) && file.text(kScheme) == "first";
  Parts parts = tokenizers::sentence_piece_bpe(first                                    ? Prefix::first
                                               : flag(file, "add_space_prefix", scored) ? Prefix::each
                                                                                        : Prefix::none);
  parts.scored = scored;
  if (!scored) parts.merges = file.texts("tokenizer.ggml.merges");
  add_pieces(vocabulary, parts);
  add_frame(vocabulary, parts, true, false);
  // A file does not keep that Phi-3's markers take the white space after them along.
  if (file.text("general.architecture") == "phi3") {
    for (Piece& piece : parts.pieces) {
      piece.rstrip =
          piece.spelling == "</s>" || (piece.spelling.starts_with("<|") && piece.spelling != "<|endoftext|>");
    }
  }
  return parts;
}

Parts unigram(const Vocabulary& vocabulary) {
  constexpr std::string_view kMap = "tokenizer.ggml.precompiled_charsmap";
  const File& file = vocabulary.file;
  const std::vector<double> numbers = file.has(kMap) ? file.numbers(kMap) : std::vector<double>();
  std::string map(numbers.size(), 0);
  std::ranges::transform(numbers, map.begin(), [](double byte) {
    return static_cast<char>(static_cast<int>(std::clamp(byte, -128.0, 255.0)));
  });
  Parts parts =
      tokenizers::unigram(map, flag(file, "add_space_prefix", false), flag(file, "remove_extra_whitespaces", false),
                          vocabulary.id_of("unknown").value_or(2));
  add_pieces(vocabulary, parts);
  add_frame(vocabulary, parts, false, true);
  return parts;
}

// The converter marks the tokens that start a word, where BERT marks the others.
Parts word_piece(const Vocabulary& vocabulary) {
  const bool lowercase = flag(vocabulary.file, "normalizer.lowercase", true);
  const std::optional<Token> unknown = vocabulary.id_of("unknown");
  Parts parts = tokenizers::word_piece(lowercase, flag(vocabulary.file, "normalizer.strip_accents", lowercase),
                                       /*isolate_ideographs=*/true, unknown ? vocabulary.tokens[*unknown] : "[UNK]");
  add_pieces(vocabulary, parts);
  for (Piece& piece : parts.pieces) {
    if (piece.spelling.starts_with(kSpaceMark)) {
      piece.spelling.erase(0, kSpaceMark.size());
    } else if (piece.role == Piece::Role::ordinary && !(piece.spelling.starts_with('[') && piece.spelling.size() > 1)) {
      piece.spelling.insert(0, "##");
    }
  }
  parts.first = vocabulary.id_of("cls") ? vocabulary.id_of("cls") : vocabulary.id_of("bos");
  parts.last = vocabulary.id_of("seperator");  // so spelled
  return parts;
}

}  // namespace

Vocabulary::Vocabulary(const File& source)
    : file(source), tokens(file.texts("tokenizer.ggml.tokens")), kinds(file.integers("tokenizer.ggml.token_type")) {
  if (kinds.size() != tokens.size()) file.refuse("tokenizer.ggml.token_type", "must have an entry for each token");
}

std::optional<Token> Vocabulary::id_of(std::string_view role) const {
  const std::string key = sluice::format("tokenizer.ggml.{}_token_id", role);
  if (!file.has(key)) return std::nullopt;
  if (file.integer(key) >= std::ssize(tokens)) file.refuse(key, "is not the id of a token");
  return file.integer(key);
}

std::string tokenizer_json(const File& file) {
  constexpr std::string_view kKey = "tokenizer.ggml.model";
  const std::string_view model = file.text(kKey);
  const Vocabulary vocabulary(file);
  if (model == "gpt2") return to_json(byte_level(vocabulary));
  if (model == "llama" || model == "gemma4") return to_json(sentence_piece(vocabulary, /*scored=*/model == "llama"));
  if (model == "t5") return to_json(unigram(vocabulary));
  if (model == "bert") return to_json(word_piece(vocabulary));
  unsupported(file, kKey, {"gpt2", "llama", "gemma4", "t5", "bert"});
}

}  // namespace sluice::gguf
