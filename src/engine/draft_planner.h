#pragma once

#include <array>
#include <span>
#include <vector>

#include "engine/draft_costs.h"
#include "engine/sequence.h"
#include "engine/speculation.h"

namespace sluice {

// Decides the drafts of each step: those that promise the most tokens for the time, by measured costs and recent
// acceptance. It also keeps an account of the time that drafts have saved and lost, into which each step pays a
// hundredth of its own, and makes none while that is overdrawn. So wrong promises cost about a hundredth.
class DraftPlanner {
 public:
  DraftPlanner(SpeculationOptions options, int most_drafted);

  // Sets the `drafts` of each sequence, up to its `drafts.room`, and at most `rows` in all. The time of a step that
  // `prefills` says nothing of its drafts, so nothing new is tried in it.
  DraftLoad plan(std::span<Sequence* const> decodes, int rows, bool prefills);

  // These three take the results of a step. The first is for each token that a sequence has just gained.
  void observe_token(Sequence& sequence);
  void observe_drafter(Sequence& sequence, int drafted, int accepted);
  void observe_step(const DraftLoad& load, int accepted, std::optional<double> seconds);

 private:
  // How many drafts are expected to be accepted, for each number that is made.
  using Yields = std::array<double, kMaxDrafts + 1>;

  struct Choice {
    int passes = 0;
    int copied = 0;  // the most drafts of a sequence that is copying
  };

  struct Prospect {
    int room = 0;
    Yields drafted{}, copied{};
    int worth_copying = 0;
    double still_copying = 0;  // the chance of that, after the step in flight

    int drafts(const Choice& choice) const;
    double yield(const Choice& choice) const;
  };

  Prospect prospect_of(Sequence& sequence);
  double copy_rate(int matched) const;
  DraftLoad load_of(const Choice& choice) const;
  Choice fixed_choice(int rows) const;
  Choice best_choice(int rows, bool prefills) const;

  SpeculationOptions options_;
  int most_drafted_;
  DraftCosts costs_;
  std::array<Rate, kMaxDrafts> drafter_trials_;     // of each draft whose predecessor was accepted
  std::array<double, kMaxDrafts> drafter_rates_{};  // as of the last plan
  std::array<Rate, 8> copy_trials_;                 // by the bits in the length of the match
  double balance_;                                  // in plain steps
  std::vector<Prospect> prospects_;
};

}  // namespace sluice
