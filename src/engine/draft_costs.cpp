#include "engine/draft_costs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "base/portable.h"

namespace sluice {
namespace {

constexpr int kWarmUpRuns = 2;  // of a new shape, which capture graphs and fault pages in
constexpr size_t kMostSamples = 9, kBaselineSamples = 4;
constexpr int kBaselineSteps = 40;  // how long a plain step's time is good for
constexpr int kCurrentSteps = 1024, kStepsBetweenBaselines = 256;

constexpr double kNear = 1.5;  // how far apart two loads may be for one to stand in for the other

constexpr double kFirstRate = 0.03;
constexpr double kOptimism = 0.9;

// Exact up to 8, and then four to an octave.
int bucket(int count) {
  const int shift = std::max(0, static_cast<int>(std::bit_width(static_cast<unsigned>(count))) - 3);
  return ceil_div(count, 1 << shift) << shift;
}

double apart(double a, double b) { return std::max(a / b, b / a); }

// The lower one, since disturbances mostly lengthen a step.
double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

}  // namespace

DraftCosts::Key DraftCosts::key_of(const DraftLoad& load) {
  return {bucket(load.sequences), load.passes, bucket(ceil_div(4 * load.drafts, load.sequences))};
}

// A cost seems to fall as it ages, so that one which has changed, or was measured badly, gets another try.
double DraftCosts::rate_of(const Cell& cell) const {
  const int64_t age = (steps_ - cell.measured_at) / kCurrentSteps;
  return age == 0 ? cell.rate : cell.rate * std::pow(kOptimism, age);
}

std::optional<DraftCosts::Estimate> DraftCosts::estimate(const DraftLoad& load) const {
  const bool timed_lately = steps_ - baseline_at_ < kStepsBetweenBaselines;
  if (const auto own = cells_.find(key_of(load)); own != cells_.end() && own->second.measured()) {
    const Cell& cell = own->second;
    return Estimate{rate_of(cell) * load.size(), true, timed_lately || steps_ - cell.measured_at < kCurrentSteps};
  }

  std::optional<double> borrowed, cheapest;
  double nearest = kNear, largest = 1;
  const auto last = cells_.lower_bound({static_cast<int>(kNear * load.sequences) + 1, 0, 0});
  for (auto next = cells_.lower_bound({static_cast<int>(load.sequences / kNear), 0, 0}); next != last; ++next) {
    const Cell& cell = next->second;
    if (!cell.measured()) continue;
    cheapest = std::min(cheapest.value_or(1), rate_of(cell));
    largest = std::max(largest, cell.load.size());
    const double distance = apart(load.sequences, cell.load.sequences) * apart(load.size(), cell.load.size());
    if (cell.load.passes != load.passes || distance > nearest) continue;
    nearest = distance;
    borrowed = rate_of(cell) * std::max(1.0, static_cast<double>(load.sequences) / cell.load.sequences);
  }
  if (borrowed) return Estimate{*borrowed * load.size(), true, timed_lately};
  if (load.size() > 2 * largest) return std::nullopt;
  return Estimate{.extra = kOptimism * cheapest.value_or(kFirstRate) * load.size()};
}

bool DraftCosts::has_baseline(int sequences) const {
  return plain_.size() == kBaselineSamples && std::ranges::all_of(plain_, [&](const PlainStep& plain) {
           return steps_ - plain.step < kBaselineSteps && 16 * std::abs(plain.sequences - sequences) <= sequences;
         });
}

void DraftCosts::record(const DraftLoad& load, double seconds) {
  ++steps_;
  if (load.drafts == 0) {
    plain_.push_back({load.sequences, steps_, seconds});
    if (plain_.size() > kBaselineSamples) plain_.pop_front();
    if (has_baseline(load.sequences)) baseline_at_ = steps_;
    return;
  }
  Cell& cell = cells_[key_of(load)];
  if (cell.runs < kWarmUpRuns) {
    ++cell.runs;
    return;
  }
  if (!has_baseline(load.sequences)) return;
  std::vector<double> baseline(plain_.size());
  std::ranges::transform(plain_, baseline.begin(), &PlainStep::seconds);

  // No draft costs more than a step of its own.
  const double extra = seconds / std::max(median(baseline), 1e-9) - 1;
  cell.samples.push_back(std::clamp(extra / load.size(), 0.0, 1.0));
  if (cell.samples.size() > kMostSamples) cell.samples.pop_front();
  cell.rate = median({cell.samples.begin(), cell.samples.end()});
  cell.load = load;
  cell.measured_at = steps_;
}

}  // namespace sluice
