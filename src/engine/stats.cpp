#include "engine/stats.h"

#include <algorithm>
#include <functional>

namespace sluice {

EngineStats& EngineStats::operator+=(const EngineStats& other) {
  using S = EngineStats;
  const auto add = [&](auto... fields) { ((this->*fields += other.*fields), ...); };
  add(&S::running, &S::waiting, &S::used_pages, &S::cached_pages, &S::claimed_window_pages, &S::held_window_pages,
      &S::snapshots, &S::cache_queries, &S::cache_hits, &S::prompt_tokens, &S::generated_tokens, &S::preemptions,
      &S::encoded_images, &S::spilled_bytes, &S::verifications, &S::draft_tokens, &S::accepted_tokens, &S::steps,
      &S::step_rows, &S::busy_seconds);
  accepted_by_position.resize(std::max(accepted_by_position.size(), other.accepted_by_position.size()));
  const auto add_each = [](auto& sums, const auto& terms) {
    std::transform(terms.begin(), terms.end(), sums.begin(), sums.begin(), std::plus{});
  };
  add_each(accepted_by_position, other.accepted_by_position);
  add_each(steps_by_rows, other.steps_by_rows);
  return *this;
}

}  // namespace sluice
