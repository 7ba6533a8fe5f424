#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "base/portable.h"

namespace sluice::subword {

using OnPiece = std::function<void(std::string_view)>;

// A way to cut words into tokens. Safe to share between threads.
class Model {
 public:
  virtual ~Model() = default;

  // A function for one thread that appends each word's tokens to `tokens`, and keeps its buffers between words.
  virtual OnPiece encoder(std::vector<Token>& tokens) const = 0;
};

}  // namespace sluice::subword
