#include "engine/constrained.h"

#include <algorithm>

#include "base/error.h"

namespace sluice {
namespace {

constexpr uint32_t kAny = ~uint32_t{0};

bool allows(std::span<const uint32_t> mask, Token token) { return (mask[token / 32] >> (token % 32) & 1) != 0; }

}  // namespace

// After a failure the constraint's state is unknown, so it is used no more.
template <typename Action>
void Constrained::guard(const Action& action) {
  if (!error_.empty()) return;
  try {
    action();
  } catch (const std::exception& error) {
    error_ = sluice::format("the output's constraint has failed: {}", error.what());
  }
}

Constrained::Constrained(const Constraint& fresh, std::span<const Token> stops) : stops_(stops) {
  guard([&] { constraint_ = fresh.clone(); });
}

void Constrained::fill(std::span<const Token> drafts, std::span<uint32_t> masks) {
  const size_t words = masks.size() / (drafts.size() + 1);
  dead_end_.reset();
  guard([&] {
    int ahead = 0;
    for (;; ++ahead) {
      const std::span mask = masks.first(words);
      if (!constraint_->fill(mask)) std::ranges::fill(mask, kAny);
      if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) {
        dead_end_ = ahead;
        break;
      }
      masks = masks.subspan(words);
      if (ahead == std::ssize(drafts)) break;
      const Token draft = drafts[ahead];
      if (!allows(mask, draft) || is_stop(draft) || !constraint_->accept(draft)) break;
    }
    if (ahead > 0) constraint_->roll_back(ahead);
  });
  std::ranges::fill(masks, kAny);  // no sample of these rows will be taken
}

bool Constrained::take(Token token) {
  guard([&] {
    if (dead_end_ && (*dead_end_)-- == 0) fail("it allows no token");
    if (!is_stop(token) && !constraint_->accept(token)) fail("it allows no token that the request's biases do");
  });
  return error_.empty();
}

bool Constrained::is_stop(Token token) const { return std::ranges::binary_search(stops_, token); }

}  // namespace sluice
