#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "engine/pool.h"
#include "engine/sequence.h"

namespace sluice {

// The pages of the layers that attend to a window. Each is the twin of an ordinary page, with the same positions of the
// same tokens, so the prefix tree need not know of them. A sequence holds only the twins that its next step can see.
// Those that it leaves behind stay until their room is needed or their ordinary page goes.
//
// A running sequence claims as many as it could hold between steps, and so never lacks one. What is not in use lets a
// step have longer chunks.
class WindowPages {
 public:
  // With a `window` of 0 there are none, and they limit nothing. Unless it `keeps`, a twin goes when it is left.
  WindowPages(int count, int window, bool keeps) : window_(window), keeps_(keeps), pool_(count) {}

  // The most that a sequence claims.
  static int span(int window) { return ceil_div(window, kPageTokens) + 2; }

  // The furthest position, up to `length`, whose window is there. `pages` are the ordinary ones.
  int resumable(std::span<const int> pages, int length) const;

  // How many would be unclaimed, or lacking, if `leaving` were released and `sequence` started.
  int left(const Sequence& sequence, std::span<Sequence* const> leaving) const;

  // Holds the window of a resumable position, and returns the twin that it ends in, if it does.
  std::optional<int> resume(Sequence& sequence, std::span<const int> pages, int length);

  // Claims for one more ordinary page, unless fewer than `spare` would be left then.
  bool grow(const Sequence& sequence, int spare);

  // Gives the sequence twins up to its position.
  void extend(Sequence& sequence);

  // Lets go of those that no later step can see. Only between steps, since another sequence may take them.
  void slide(Sequence& sequence);

  void release(Sequence& sequence);

  // An ordinary page has been freed.
  void forget(int page);

  int twin_of(int page) const { return twins_[page].page; }

  // How many rows of prompts a step can have.
  int prompt_rows(int running) const;

  int claimed() const { return claimed_; }
  int held() const { return pool_.used(); }

 private:
  static constexpr int kNone = -1;

  struct Twin {
    int page = kNone;
    int users = 0;
    bool at_landmark = false;
    int64_t left_at = 0;
  };

  using Rank = std::tuple<bool, int64_t, int>;  // the lowest goes first; it ends with the ordinary page

  Rank rank_of(int page) const { return {twins_[page].at_landmark, twins_[page].left_at, page}; }
  int first_index(int position) const { return std::max(0, position + 1 - window_) / kPageTokens; }
  int claim(int64_t pages) const { return static_cast<int>(std::min<int64_t>(pages, span(window_))); }
  int unclaimed() const { return pool_.free() + pool_.used() - claimed_; }
  void leave(Sequence& sequence, int end);

  int window_;
  bool keeps_;
  Pool pool_;
  std::vector<Twin> twins_;  // by ordinary page
  std::set<Rank> idle_;
  int claimed_ = 0;
  int64_t departures_ = 0;
};

}  // namespace sluice
