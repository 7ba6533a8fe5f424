#include "engine/ngram_index.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace sluice {
namespace {

constexpr int kCandidates = 16;

}  // namespace

void NgramIndex::extend(std::span<const Token> tokens) {
  for (int position = size_; matched_ > 0 && position < std::ssize(tokens); ++position) {
    matched_ = tokens[source_++] == tokens[position] ? matched_ + 1 : 0;
  }
  if (tokens.size() > heads_.size()) {
    heads_.assign(std::bit_ceil(tokens.size() + tokens.size() / 2), 0);
    size_ = 0;
  }
  earlier_.resize(tokens.size() + 1);
  for (int end = std::max(size_ + 1, shortest_); end <= std::ssize(tokens); ++end) {
    earlier_[end] = std::exchange(head_of(tokens, end), end);
  }
  size_ = static_cast<int>(tokens.size());
  if (matched_ < longest_) search(tokens);
}

int& NgramIndex::head_of(std::span<const Token> tokens, int end) {
  uint64_t hash = 0;
  for (const Token token : tokens.subspan(end - shortest_, shortest_)) hash = (hash + token) * 0x9E3779B97F4A7C15;
  return heads_[(hash >> 32) & (heads_.size() - 1)];
}

void NgramIndex::search(std::span<const Token> tokens) {
  int end = earlier_[size_];
  for (int tried = 0; end > 0 && tried < kCandidates && matched_ < longest_; ++tried, end = earlier_[end]) {
    int length = 0;
    while (length < std::min(longest_, end) && tokens[end - 1 - length] == tokens[size_ - 1 - length]) ++length;
    if (length < shortest_ || length <= matched_) continue;
    source_ = end;
    matched_ = length;
  }
}

}  // namespace sluice
