// vLLM's allowed_token_ids and bad_words.
#include <algorithm>

#include "base/error.h"
#include "chat/constraints.h"

namespace sluice::chat {
namespace {

class WordConstraint final : public Constraint {
 public:
  struct Rules {
    std::vector<uint32_t> allowed;
    std::vector<std::vector<Token>> banned;  // the last token of each may not follow the others
  };

  explicit WordConstraint(Rules rules) : rules_(std::make_shared<const Rules>(std::move(rules))) {}

  std::unique_ptr<Constraint> clone() const override { return std::make_unique<WordConstraint>(*this); }

  bool fill(std::span<uint32_t> mask) override {
    std::ranges::copy(rules_->allowed, mask.begin());
    for (const std::vector<Token>& word : rules_->banned) {
      if (lacks_only_its_end(word)) set_allowed(mask, word.back(), false);
    }
    return true;
  }

  bool accept(Token token) override {
    const auto ends = [&](const std::vector<Token>& word) { return word.back() == token && lacks_only_its_end(word); };
    if ((rules_->allowed[token / 32] >> (token % 32) & 1) == 0 || std::ranges::any_of(rules_->banned, ends))
      return false;
    output_.push_back(token);
    return true;
  }

  void roll_back(int count) override { output_.resize(output_.size() - count); }

 private:
  bool lacks_only_its_end(const std::vector<Token>& word) const {
    return word.size() <= output_.size() + 1 && std::equal(word.rbegin() + 1, word.rend(), output_.rbegin());
  }

  std::shared_ptr<const Rules> rules_;
  std::vector<Token> output_;
};

}  // namespace

std::unique_ptr<Constraint> make_word_constraint(const Vocabulary& vocabulary, const GenerationOptions& options) {
  WordConstraint::Rules rules{.allowed = std::vector<uint32_t>((vocabulary.size + 31) / 32)};
  if (!options.allowed_tokens) allow_all(rules.allowed, vocabulary.size);
  for (const Token token : options.allowed_tokens.value_or(std::vector<Token>())) {
    if (token >= vocabulary.size) reject("allowed_token_ids", "allowed_token_ids holds {}, which is no token", token);
    set_allowed(rules.allowed, token, true);
  }
  for (const std::string& word : options.bad_words) {
    const std::string bare(trim_start(word));
    if (bare.empty()) reject("bad_words", "bad_words must not hold an empty word");
    const Tokenizer& tokenizer = vocabulary.text.tokenizer("bad_words");
    for (const std::string& spelling : {bare, " " + bare}) {
      std::vector<Token> tokens = tokenizer.encode(spelling, /*add_special_tokens=*/false);
      if (!tokens.empty() && tokens.back() < vocabulary.size) rules.banned.push_back(std::move(tokens));
    }
  }
  return std::make_unique<WordConstraint>(std::move(rules));
}

}  // namespace sluice::chat
