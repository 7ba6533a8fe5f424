#include "text/subword/model_reader.h"

#include <utility>

#include "base/base64.h"
#include "text/subword/component.h"
#include "text/subword/json_cursor.h"
#include "text/subword/merger.h"
#include "text/subword/unigram.h"
#include "text/subword/word_piece.h"

namespace sluice::subword {
namespace {

bool is_set(const Json& options, const char* name) {
  const Json value = options.value(name, Json());
  return !value.is_null() && value != false && value != 0 && value != "";
}

// Returns the scores, if there are any.
std::vector<double> read_vocabulary(JsonCursor cursor, const Json& options, Vocabulary& vocabulary) {
  const bool base64 = is_set(options, "base64");
  std::vector<Token> fallbacks, reachable;
  const auto define = [&](Token token, std::string_view spelling) {
    if (base64) {
      const std::optional<std::string> bytes = from_base64(spelling);
      if (!bytes) fail("token {} is not base64", token);
      vocabulary.define_bytes(token, *bytes);
    } else if (!vocabulary.define(token, spelling)) {
      return;
    }
    const bool is_fallback = vocabulary.alphabet() == Alphabet::sentence_piece && fallback_byte(spelling);
    (is_fallback ? fallbacks : reachable).push_back(token);
  };
  std::vector<double> scores;
  if (cursor.peek() == '{') {
    cursor.members([&](std::string_view spelling) { define(cursor.natural(), spelling); });
  } else {
    cursor.elements([&] {
      scores.push_back(0);
      if (cursor.peek() == 'n') return static_cast<void>(cursor.skip());
      cursor.expect('[');
      define(static_cast<Token>(scores.size() - 1), cursor.string());
      cursor.expect(',');
      scores.back() = cursor.number();
      cursor.expect(']');
    });
  }
  // A character's own token comes later, and so is found before the fallback for its byte.
  if (is_set(options, "byte_fallback")) reachable.insert(reachable.begin(), fallbacks.begin(), fallbacks.end());
  vocabulary.index(reachable);
  return scores;
}

// A merge is "left right" in older files and ["left", "right"] in newer ones.
std::vector<Merger::Merge> read_merges(JsonCursor cursor, const Vocabulary& vocabulary) {
  std::vector<Merger::Merge> merges;
  std::string joined;
  const auto need = [&](std::optional<Token> token) {
    if (!token) fail("merge {} names a token that the vocabulary lacks", merges.size());
    return *token;
  };
  const auto read_part = [&](std::string_view spelling) {
    const size_t start = joined.size();
    return need(append_unspelled(joined, spelling, vocabulary.alphabet())
                    ? vocabulary.find(std::string_view(joined).substr(start))
                    : std::nullopt);
  };
  cursor.elements([&] {
    joined.clear();
    Merger::Merge merge{.rank = static_cast<uint32_t>(merges.size())};
    if (cursor.peek() == '[') {
      cursor.expect('[');
      merge.left = read_part(cursor.string());
      cursor.expect(',');
      merge.right = read_part(cursor.string());
      cursor.expect(']');
    } else {
      const std::string_view line = cursor.string();
      if (line.starts_with("#version")) return;
      merge.left = read_part(line.substr(0, line.find(' ')));
      merge.right = read_part(line.substr(line.find(' ') + 1));
    }
    merge.joined = need(vocabulary.find(joined));
    merges.push_back(merge);
  });
  return merges;
}

std::unique_ptr<const Model> read_bpe(const Json& options, std::string_view merges, std::span<const double> scores,
                                      const Vocabulary& vocabulary) {
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (is_set(options, option)) unsupported("BPE option", option);
  }
  if (vocabulary.alphabet() == Alphabet::sentence_piece && !is_set(options, "byte_fallback")) {
    unsupported("model", "SentencePiece without byte_fallback");
  }
  if (merges.empty() && scores.empty()) fail("the model lacks \"merges\"");
  auto merger = std::make_unique<const Merger>(
      vocabulary, merges.empty() ? merges_by_score(vocabulary, scores) : read_merges(JsonCursor(merges), vocabulary),
      is_set(options, "ignore_merges"));
  for (const char* option : {"unk_token", "byte_fallback"}) {
    if (is_set(options, option) && !merger->has_every_byte()) unsupported("BPE option", option);
  }
  return merger;
}

std::unique_ptr<const Model> read_word_piece(const Json& options, const Vocabulary& vocabulary) {
  const std::string spelling = options.value("unk_token", "[UNK]");
  const std::optional<Token> unknown = vocabulary.find(spelling);
  if (!unknown) fail("the vocabulary lacks its unk_token, {}", spelling);
  return std::make_unique<const WordPiece>(
      vocabulary, WordPiece::Options{.unknown = *unknown,
                                     .continuation = options.value("continuing_subword_prefix", "##"),
                                     .max_characters = options.value("max_input_chars_per_word", size_t{100})});
}

std::unique_ptr<const Model> read_unigram(const Json& options, std::vector<double> scores,
                                          const Vocabulary& vocabulary) {
  if (is_set(options, "byte_fallback")) unsupported("Unigram option", "byte_fallback");
  if (scores.empty()) fail("a Unigram's \"vocab\" must list tokens with their scores");
  std::optional<Token> unknown;
  if (const Json id = options.value("unk_id", Json()); !id.is_null()) unknown = id.get<Token>();
  if (unknown && (*unknown < 0 || *unknown >= vocabulary.size())) fail("unk_id is not the id of a token");
  return std::make_unique<const Unigram>(vocabulary, std::move(scores), unknown);
}

}  // namespace

std::unique_ptr<const Model> read_model(const Json& options, std::string_view vocab, std::string_view merges,
                                        Vocabulary& vocabulary) {
  if (vocab.empty()) fail("the model lacks \"vocab\"");
  // Older files leave the type out.
  const std::string type = options.value("type", !merges.empty() ? "BPE" : vocab[0] == '[' ? "Unigram" : "WordPiece");
  if (type != "BPE" && type != "WordPiece" && type != "Unigram") unsupported("model", type);
  if ((type == "WordPiece") != (vocabulary.alphabet() == Alphabet::plain) ||
      (type == "Unigram" && vocabulary.alphabet() != Alphabet::sentence_piece)) {
    unsupported("model", type + " with this decoder");
  }
  std::vector<double> scores = read_vocabulary(JsonCursor(vocab), options, vocabulary);
  if (type == "BPE") return read_bpe(options, merges, scores, vocabulary);
  return type == "Unigram" ? read_unigram(options, std::move(scores), vocabulary)
                           : read_word_piece(options, vocabulary);
}

}  // namespace sluice::subword
