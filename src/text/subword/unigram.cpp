#include "text/subword/unigram.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace sluice::subword {
namespace {

constexpr double kUnknownPenalty = 10;  // SentencePiece's

}  // namespace

Unigram::Unigram(const Vocabulary& vocabulary, std::vector<double> scores, std::optional<Token> unknown)
    : vocabulary_(vocabulary),
      prefixes_(vocabulary),
      scores_(std::move(scores)),
      unknown_(unknown),
      unknown_score_((scores_.empty() ? 0 : std::ranges::min(scores_)) - kUnknownPenalty) {}

OnPiece Unigram::encoder(std::vector<Token>& tokens) const {
  return [this, &tokens, best = std::vector<Path>()](std::string_view word) mutable {
    search(word, best);
    const auto start = std::ssize(tokens);
    for (size_t end = word.size(); end > 0; end -= best[end].size) {
      const Token token = best[end].token;
      if (token != unknown_ || std::ssize(tokens) == start || tokens.back() != token) tokens.push_back(token);
    }
    std::reverse(tokens.begin() + start, tokens.end());
  };
}

void Unigram::search(std::string_view word, std::vector<Path>& best) const {
  best.assign(word.size() + 1, {});
  for (size_t at = 0; at < word.size();) {
    const std::string_view rest = word.substr(at);
    const auto offer = [&](Token token, size_t size, double score) {
      Path& path = best[at + size];
      score += best[at].score;
      if (path.token < 0 || score > path.score) path = {score, token, static_cast<uint32_t>(size)};
    };
    const size_t character = utf8::first(rest).size;
    bool covered = false;
    for (size_t size = character, reach = prefixes_.reach(rest); size <= reach; ++size) {
      if (size < rest.size() && utf8::is_continuation(rest[size])) continue;
      const std::optional<Token> token = vocabulary_.find(rest.substr(0, size));
      if (token) offer(*token, size, scores_[*token]);
      covered |= token && size == character;
    }
    if (!covered) {
      if (!unknown_) fail("the tokenizer has no token for \"{}\", and no unk_id", rest.substr(0, character));
      offer(*unknown_, character, unknown_score_);
    }
    at += character;
  }
}

}  // namespace sluice::subword
