#include "text/subword/word_piece.h"

#include <utility>

#include "text/utf8.h"

namespace sluice::subword {

WordPiece::WordPiece(const Vocabulary& vocabulary, Options options)
    : vocabulary_(vocabulary), prefixes_(vocabulary), options_(std::move(options)) {}

OnPiece WordPiece::encoder(std::vector<Token>& tokens) const {
  return [this, &tokens, buffer = std::string()](std::string_view word) mutable {
    const size_t start = tokens.size();
    const bool too_long = word.size() > options_.max_characters && utf8::count(word) > options_.max_characters;
    if (!too_long && cover(word, buffer, tokens)) return;
    tokens.resize(start);
    tokens.push_back(options_.unknown);
  };
}

bool WordPiece::cover(std::string_view word, std::string& buffer, std::vector<Token>& tokens) const {
  if (const std::optional<Token> whole = vocabulary_.find(word)) {
    tokens.push_back(*whole);
    return true;
  }
  for (size_t marker = 0; !word.empty(); marker = options_.continuation.size()) {
    const std::string_view rest = buffer.assign(options_.continuation, 0, marker).append(word);
    size_t size = prefixes_.reach(rest);
    for (; size > marker; --size) {
      if (size < rest.size() && utf8::is_continuation(rest[size])) continue;
      if (const std::optional<Token> token = vocabulary_.find(rest.substr(0, size))) {
        tokens.push_back(*token);
        break;
      }
    }
    if (size <= marker) return false;
    word.remove_prefix(size - marker);
  }
  return true;
}

}  // namespace sluice::subword
