// Follows a reply as the ReasoningSplitter will read it. The reasoning is free until its budget is spent, and the
// answer follows the grammar. Under a grammar the reply cannot end before its answer is complete.
#include <algorithm>
#include <optional>

#include "base/error.h"
#include "chat/constraints.h"
#include "text/grammar/grammar.h"

namespace sluice::chat {
namespace {

struct Rules {
  const Tokenizer& tokenizer;
  int vocab_size = 0;
  std::vector<Token> ends;
  std::string_view close;
  std::optional<Token> open;
  std::vector<Token> opening;  // forced, where an answer would start with the same token
  std::optional<int> budget;
  std::vector<Token> closing;  // forced once the budget is spent
  std::vector<Token> gaps;     // may come between the reasoning and the answer
};

struct State {
  enum class Phase { start, reasoning, gap, answer, free };

  Phase phase = Phase::free;
  int reasoned = 0;      // tokens
  size_t closed = 0;     // bytes of the closing tag with which the reasoning so far ends
  bool matched = false;  // the matcher took the token that led here
};

using Phase = State::Phase;

bool contains(const std::vector<Token>& tokens, Token token) { return std::ranges::count(tokens, token) > 0; }

class ReplyConstraint final : public Constraint {
 public:
  ReplyConstraint(Rules rules, Phase first, const grammar::Grammar* grammar)
      : rules_(std::make_shared<const Rules>(std::move(rules))), states_{{first}} {
    if (grammar) matcher_.emplace(*grammar);
  }

  std::unique_ptr<Constraint> clone() const override { return std::make_unique<ReplyConstraint>(*this); }

  bool fill(std::span<uint32_t> mask) override {
    const Phase phase = states_.back().phase;
    if (const std::optional<Token> token = forced()) {
      std::ranges::fill(mask, 0);
      set_allowed(mask, *token, true);
      return true;
    }
    if (!matcher_ || phase == Phase::free) return false;
    phase == Phase::reasoning ? allow_all(mask, rules_->vocab_size) : matcher_->fill(mask);
    ban_padding(mask, rules_->vocab_size);
    for (const Token end : rules_->ends) set_allowed(mask, end, may_end());
    if (phase == Phase::start && rules_->open) set_allowed(mask, *rules_->open, true);
    if (phase == Phase::gap) {
      for (const Token gap : rules_->gaps) set_allowed(mask, gap, true);
    }
    return true;
  }

  bool accept(Token token) override {
    const std::optional<State> next = after(token);
    if (next) states_.push_back(*next);
    return next.has_value();
  }

  void roll_back(int count) override {
    for (; count > 0; --count, states_.pop_back()) {
      if (states_.back().matched) matcher_->roll_back();
    }
  }

 private:
  std::optional<Token> forced() const {
    const State& state = states_.back();
    if (state.phase == Phase::start && !rules_->opening.empty()) return rules_->opening.at(states_.size() - 1);
    if (state.phase != Phase::reasoning || !rules_->budget || state.reasoned < *rules_->budget) return std::nullopt;
    return rules_->closing.at(state.reasoned - *rules_->budget);
  }

  bool may_end() const { return states_.back().phase != Phase::reasoning && matcher_->complete(); }

  std::optional<State> after(Token token) {
    const Phase phase = states_.back().phase;
    if (forced().value_or(token) != token) return std::nullopt;
    if (phase == Phase::free) return State{};
    // Only with ignore_eos does anything follow.
    if (matcher_ && contains(rules_->ends, token)) return may_end() ? std::optional(State{}) : std::nullopt;
    if (phase == Phase::reasoning) return after_thought(token);
    if (phase == Phase::start && !rules_->opening.empty()) {
      return State{states_.size() < rules_->opening.size() ? Phase::start : Phase::reasoning};
    }
    if (phase == Phase::start && token == rules_->open) return State{Phase::reasoning};
    if (!matcher_) {
      return State{phase == Phase::start && trim_start(rules_->tokenizer.bytes(token)).empty() ? phase : Phase::free};
    }
    if (phase == Phase::gap && contains(rules_->gaps, token)) return State{Phase::answer};
    return matcher_->accept(token) ? std::optional(State{.phase = Phase::answer, .matched = true}) : std::nullopt;
  }

  // The closing tag is sought in the text, since a model may spell it in pieces.
  State after_thought(Token token) {
    const State& state = states_.back();
    const std::string text = std::string(rules_->close.substr(0, state.closed)).append(rules_->tokenizer.bytes(token));
    const MarkerMatch close = find_marker(text, {&rules_->close, 1});
    if (close.marker.empty()) return {Phase::reasoning, state.reasoned + 1, text.size() - close.position};
    if (!matcher_) return {};
    const std::string_view begun =
        trim_start(std::string_view(text).substr(close.position + close.marker.size()), "\n");
    if (begun.empty()) return {Phase::gap};
    if (!matcher_->accept(begun)) fail("the token that ended the reasoning also began an answer outside the grammar");
    return {.phase = Phase::answer, .matched = true};
  }

  std::shared_ptr<const Rules> rules_;
  std::optional<grammar::Matcher> matcher_;
  std::vector<State> states_;  // before the first token, and after each
};

}  // namespace

std::unique_ptr<Constraint> make_reply_constraint(const Vocabulary& vocabulary, const ReplyFormat& format,
                                                  const GenerationOptions& options) {
  const Tokenizer& tokenizer = vocabulary.text.tokenizer();
  Rules rules{.tokenizer = tokenizer, .vocab_size = vocabulary.size, .ends = vocabulary.ends};
  const auto find = [&](std::string_view text) {
    const std::optional<Token> token = tokenizer.find(text);
    return token && *token < vocabulary.size ? token : std::nullopt;
  };
  if (format.reasoning) {
    rules.close = format.reasoning->close;
    const std::vector<Token> opening = tokenizer.encode(format.reasoning->open, /*add_special_tokens=*/false);
    if (format.has_headers()) rules.opening = opening;
    // Gemma's is a special token and a word.
    const bool starts_special = !opening.empty() && tokenizer.is_special(opening[0]);
    rules.open = find(starts_special ? tokenizer.bytes(opening[0]) : format.reasoning->open);
    rules.budget = options.thinking_budget;
    rules.closing = tokenizer.encode(vocabulary.text.reasoning_ending(*format.reasoning), /*add_special_tokens=*/false);
    for (const std::string_view newlines : {"\n", "\n\n"}) {
      if (const std::optional<Token> gap = find(newlines); gap && !format.reasoning->harmony)
        rules.gaps.push_back(*gap);
    }
  }
  const bool may_open = format.reasoning && !(options.grammar && format.starts_in_answer);
  const Phase first = format.starts_in_reasoning ? Phase::reasoning : may_open ? Phase::start : Phase::answer;
  return std::make_unique<ReplyConstraint>(std::move(rules), first, options.grammar.get());
}

}  // namespace sluice::chat
