#include "engine/draft_planner.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace sluice {
namespace {

constexpr double kAllowance = 0.005;
constexpr double kLargestBalance = 4;  // enough to ride out bad luck
constexpr double kSmallestGain = 1.02;

constexpr double kAssumedRate = 0.75, kBestRate = 0.99;
constexpr double kDrafterMemory = 256, kSequenceMemory = 32, kCopyMemory = 256;
constexpr double kLeastChance = 0.1;  // of a copied draft that is worth a row

size_t class_of(int matched) { return std::min<size_t>(std::bit_width(static_cast<unsigned>(matched)), 7); }

// From the last token known to the last row of the step.
Step::Guess guess_for(const Sequence& sequence) {
  Step::Guess guess{static_cast<int>(sequence.tokens.size()) - 1, {sequence.tokens.back()}};
  const int count = sequence.position + sequence.drafts.count - guess.position;
  for (int ahead = 0; ahead < count; ++ahead) guess.tokens.push_back(sequence.ngrams->predict(sequence.tokens, ahead));
  return guess;
}

}  // namespace

int DraftPlanner::Prospect::drafts(const Choice& choice) const {
  return std::min(room, std::max(choice.passes, std::min(choice.copied, worth_copying)));
}

double DraftPlanner::Prospect::yield(const Choice& choice) const {
  const double otherwise = drafted[std::min(room, choice.passes)];
  return std::max(otherwise, std::lerp(otherwise, copied[drafts(choice)], still_copying));
}

DraftPlanner::DraftPlanner(SpeculationOptions options, int most_drafted)
    : options_(std::move(options)), most_drafted_(most_drafted), balance_(kLargestBalance) {}

DraftLoad DraftPlanner::plan(std::span<Sequence* const> decodes, int rows, bool prefills) {
  if (decodes.empty()) return {};
  double rate = kAssumedRate;
  for (int i = 0; i < kMaxDrafts; ++i) {
    drafter_trials_[i].fade(kDrafterMemory);
    drafter_rates_[i] = rate = drafter_trials_[i].over(rate);
  }
  prospects_.clear();
  for (Sequence* sequence : decodes) prospects_.push_back(prospect_of(*sequence));

  const Choice choice = options_.drafts ? fixed_choice(rows) : best_choice(rows, prefills);
  for (size_t i = 0; i < decodes.size(); ++i) {
    const Prospect& prospect = prospects_[i];
    Sequence::Drafts& drafts = decodes[i]->drafts;
    drafts.count = prospect.drafts(choice);
    drafts.drafted = std::min(drafts.count, choice.passes);
    if (prospect.copied[drafts.count] > prospect.drafted[drafts.drafted]) drafts.guess = guess_for(*decodes[i]);
  }
  return load_of(choice);
}

DraftPlanner::Prospect DraftPlanner::prospect_of(Sequence& sequence) {
  Prospect prospect{.room = sequence.drafts.room};
  if (most_drafted_ > 0) {
    sequence.drafter_luck.fade(kSequenceMemory);
    const double luck = sequence.drafter_luck.over(1);
    double chance = 1;
    for (int i = 0; i < prospect.room; ++i) {
      chance *= std::min(kBestRate, luck * drafter_rates_[i]);
      prospect.drafted[i + 1] = prospect.drafted[i] + chance;
    }
  }
  if (!options_.uses_ngrams()) return prospect;
  if (!sequence.ngrams)
    sequence.ngrams.emplace(options_.shortest_match, options_.longest_match).extend(sequence.tokens);
  int matched = sequence.ngrams->matched();
  if (matched == 0) return prospect;

  prospect.still_copying = 1;
  for (auto position = std::ssize(sequence.tokens); position <= sequence.position; ++position) {
    prospect.still_copying *= copy_rate(matched++);
  }
  double chance = 1;
  for (int i = 0; i < prospect.room; ++i) {
    chance *= copy_rate(matched++);
    prospect.copied[i + 1] = prospect.copied[i] + chance;
    if (options_.drafts || prospect.still_copying * chance >= kLeastChance) ++prospect.worth_copying;
  }
  return prospect;
}

// The chance that a copy of `matched` tokens goes on for one more.
double DraftPlanner::copy_rate(int matched) const {
  return std::min(kBestRate, copy_trials_[class_of(matched)].over(matched / (matched + 3.0)));
}

DraftLoad DraftPlanner::load_of(const Choice& choice) const {
  DraftLoad load{.sequences = static_cast<int>(prospects_.size())};
  for (const Prospect& prospect : prospects_) {
    load.drafts += prospect.drafts(choice);
    load.passes = std::max(load.passes, std::min(prospect.room, choice.passes));
  }
  return load;
}

DraftPlanner::Choice DraftPlanner::fixed_choice(int rows) const {
  for (int count = options_.drafts.value_or(0); count > 0; --count) {
    const Choice choice{std::min(count, most_drafted_), count};
    if (load_of(choice).drafts <= rows) return choice;
  }
  return {};
}

DraftPlanner::Choice DraftPlanner::best_choice(int rows, bool prefills) const {
  if (balance_ < 0) return {};
  const int most_passes = std::min(most_drafted_, std::ranges::max(prospects_, {}, &Prospect::room).room);
  const int most_copied = std::ranges::max(prospects_, {}, &Prospect::worth_copying).worth_copying;
  Choice best;
  double best_speed = kSmallestGain;
  bool needs_timing = false;
  for (int passes = 0; passes <= most_passes; ++passes) {
    for (int copied = passes; copied <= std::max(passes, most_copied); ++copied) {
      const Choice choice{passes, copied};
      const DraftLoad load = load_of(choice);
      if (load.drafts == 0 || load.drafts > rows) continue;
      const std::optional<DraftCosts::Estimate> cost = costs_.estimate(load);
      if (!cost || (prefills && !cost->measured)) continue;
      double accepted = 0;
      for (const Prospect& prospect : prospects_) accepted += prospect.yield(choice);
      const double speed = (1 + accepted / load.sequences) / (1 + cost->extra);
      if (speed <= best_speed) continue;
      best = choice;
      best_speed = speed;
      needs_timing = !prefills && !cost->current;
    }
  }
  return needs_timing && !costs_.has_baseline(static_cast<int>(prospects_.size())) ? Choice{} : best;
}

// What a copy would have drafted is known whether or not it did, so these rates are learned for free.
void DraftPlanner::observe_token(Sequence& sequence) {
  if (!sequence.ngrams) return;
  if (const int matched = sequence.ngrams->matched(); matched > 0) {
    Rate& trials = copy_trials_[class_of(matched)];
    trials.fade(kCopyMemory);
    trials.add(sequence.ngrams->predict(sequence.tokens, 0) == sequence.tokens.back());
  }
  sequence.ngrams->extend(sequence.tokens);
}

void DraftPlanner::observe_drafter(Sequence& sequence, int drafted, int accepted) {
  for (int i = 0; i < std::min(drafted, accepted + 1); ++i) {
    drafter_trials_[i].add(i < accepted);
    sequence.drafter_luck.add(i < accepted, drafter_rates_[i]);
  }
}

void DraftPlanner::observe_step(const DraftLoad& load, int accepted, std::optional<double> seconds) {
  if (load.sequences == 0) return;
  if (seconds) costs_.record(load, *seconds);
  balance_ += kAllowance + static_cast<double>(accepted) / load.sequences;
  if (load.drafts > 0) balance_ -= costs_.estimate(load).value_or(DraftCosts::Estimate{}).extra;
  balance_ = std::min(balance_, kLargestBalance);
}

}  // namespace sluice
