#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "engine/constraint.h"

namespace sluice {

// A constraint as a sequence uses it: ahead over drafts, and with any failure kept for that sequence to end on.
class Constrained {
 public:
  // `stops` are sorted, and must outlive this.
  Constrained(const Constraint& fresh, std::span<const Token> stops);

  // Writes a mask for the next token, and one for the token after each draft. Every mask allows some token.
  void fill(std::span<const Token> drafts, std::span<uint32_t> masks);

  // Takes the tokens that were sampled under those masks, in order. If it returns false, error() says why.
  bool take(Token token);

  const std::string& error() const { return error_; }

 private:
  template <typename Action>
  void guard(const Action& action);

  bool is_stop(Token token) const;

  std::unique_ptr<Constraint> constraint_;
  std::span<const Token> stops_;
  std::optional<int> dead_end_;  // how many more tokens lead to a mask that would have allowed none
  std::string error_;
};

}  // namespace sluice
