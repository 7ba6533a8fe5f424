#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <tuple>

namespace sluice {

// What the sequences that decode bring to a step.
struct DraftLoad {
  int sequences = 0;
  int drafts = 0;  // of them all
  int passes = 0;  // of the drafter

  // What its cost roughly grows with.
  double size() const { return static_cast<double>(drafts) / sequences + passes; }
};

// Learns how much longer drafts make a step. Costs are shares of a plain step of the same sequences, timed just before,
// so they hold as contexts grow and as the machine's speed varies.
class DraftCosts {
 public:
  struct Estimate {
    double extra = 0;       // 0.25 if the step takes a quarter longer
    bool measured = false;  // for it or a load near it; otherwise an optimistic guess, so that it gets tried
    bool current = false;   // or else it is worth some plain steps to measure it
  };

  // Nothing for a load far above any that has been measured.
  std::optional<Estimate> estimate(const DraftLoad& load) const;

  // Whether plain steps have been timed lately enough to measure others against.
  bool has_baseline(int sequences) const;

  // For each step without prefill, in order.
  void record(const DraftLoad& load, double seconds);

 private:
  // Loads that are alike.
  struct Cell {
    int runs = 0;
    std::deque<double> samples;  // of extra / size
    double rate = 0;             // their median
    DraftLoad load;              // the latest
    int64_t measured_at = 0;

    bool measured() const { return samples.size() >= 3; }
  };

  struct PlainStep {
    int sequences = 0;
    int64_t step = 0;
    double seconds = 0;
  };

  using Key = std::tuple<int, int, int>;
  static Key key_of(const DraftLoad& load);
  double rate_of(const Cell& cell) const;

  std::map<Key, Cell> cells_;
  std::deque<PlainStep> plain_;
  int64_t steps_ = 0;
  int64_t baseline_at_ = 0;
};

}  // namespace sluice
