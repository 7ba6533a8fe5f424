#pragma once

#include <vector>

#include "chat/generation_options.h"

namespace sluice::chat {

// Notices when the latest tokens are one pattern, over and over.
class RepetitionDetector {
 public:
  explicit RepetitionDetector(const RepetitionLimit& limit) : limit_(limit), runs_(limit.longest + 1) {}

  // Whether the limit is reached with this token.
  bool push(Token token) {
    if (limit_.longest == 0) return false;
    bool reached = false;
    for (int size = limit_.shortest; size <= limit_.longest && size <= std::ssize(tokens_); ++size) {
      runs_[size] = tokens_[tokens_.size() - size] == token ? runs_[size] + 1 : 0;
      reached = reached || runs_[size] / size >= limit_.count - 1;
    }
    tokens_.push_back(token);
    return reached;
  }

 private:
  RepetitionLimit limit_;
  std::vector<Token> tokens_;
  std::vector<int> runs_;  // for each size of pattern: the latest tokens that equal the one that far before
};

}  // namespace sluice::chat
