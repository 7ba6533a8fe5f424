#pragma once

#include <span>
#include <vector>

#include "base/portable.h"

namespace sluice {

// Finds the earlier passage that a sequence seems to be copying (Saxena, Prompt Lookup Decoding, 2023). It is a hash
// chain as in LZ77, so a token costs constant time however long the context is.
class NgramIndex {
 public:
  // A copy must match `shortest` tokens. Among those that match `longest`, the latest is taken.
  NgramIndex(int shortest, int longest) : shortest_(shortest), longest_(longest) {}

  // `tokens` extend those of the last call.
  void extend(std::span<const Token> tokens);

  // How many of the last tokens repeat an earlier passage, or 0.
  int matched() const { return matched_; }

  // The token `ahead` places after the last, if the copy goes on. Needs matched() > 0.
  Token predict(std::span<const Token> tokens, int ahead) const {
    return tokens[source_ + ahead % (size_ - source_)];  // a copy that overlaps its source is periodic
  }

 private:
  int& head_of(std::span<const Token> tokens, int end);
  void search(std::span<const Token> tokens);

  int shortest_, longest_;
  int size_ = 0;
  int source_ = 0;  // where the earlier passage goes on
  int matched_ = 0;
  std::vector<int> heads_;    // for each hash, the latest end of `shortest` tokens that have it, or 0
  std::vector<int> earlier_;  // for each end, the one before it with the same hash, or 0
};

}  // namespace sluice
