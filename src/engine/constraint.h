#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/portable.h"

namespace sluice {

// Limits the tokens that one sequence may generate, as a grammar or a thinking budget does. It sees the output alone,
// stop tokens included, and ends it by allowing a stop token and nothing else.
//
// One thread at a time uses a constraint, but others use its clones meanwhile. An exception ends its request alone.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // One in the same state.
  virtual std::unique_ptr<Constraint> clone() const = 0;

  // Writes all of `mask`, in which bit t % 32 of word t / 32 says that token t of the model's vocabulary may come next.
  // While any token may, it returns false instead and need not write.
  virtual bool fill(std::span<uint32_t> mask) = 0;

  // Appends a token. If that is not allowed, which a draft may not be, it returns false and changes nothing.
  virtual bool accept(Token token) = 0;

  // Takes back the last `count` accepted tokens: at most one step's drafts, and never a stop token.
  virtual void roll_back(int count) = 0;
};

}  // namespace sluice
