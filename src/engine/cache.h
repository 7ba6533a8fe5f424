#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/host_cache.h"
#include "engine/prefix_tree.h"
#include "engine/sequence.h"
#include "engine/stats.h"
#include "runtime/backend.h"

namespace sluice {

// Gives sequences their slots and pages. With prefix caching it starts each after the longest prefix that has been
// computed, and keeps what they compute until a sequence needs the memory.
//
// Steps run in order, so a prefix can be used from the step after the one that computes it, and memory can be given
// away as soon as the last copy from it has been queued.
class Cache {
 public:
  // Without `costs` nothing is kept.
  Cache(const Capacity& capacity, const std::optional<PrefixCosts>& costs);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;

  // How many pages would be left, or lacking, if `leaving` were released and `sequence` started.
  int pages_left(const Sequence& sequence, std::span<Sequence* const> leaving);

  // If it is worth waiting for one of `running` to compute a head that they share, arranges for that to be kept.
  std::optional<Sequence::Wait> find_leader(const Sequence& sequence, std::span<Sequence* const> running);

  // Needs a slot that is not running, and pages_left(sequence, {}) >= 0.
  void start(Sequence& sequence);

  // Adds a page, unless running sequences would leave fewer than `spare` then.
  bool grow(Sequence& sequence, int spare = 0);

  // Keeps what the sequence will have computed after the chunk of prefill that has just been scheduled.
  void keep_chunk(Sequence& sequence);

  void release(Sequence& sequence);

  // Forgets every prefix.
  void reset();

  // Moves the copies that must precede a step into it.
  void flush_copies(Step& step);

  void report(EngineStats& stats, int running) const;

 private:
  bool can_snapshot() const { return recurrent_ && slots_.free() + tree_.snapshots() > 0; }
  void plan_cuts(Sequence& sequence, int known);
  int plan_snapshot(Sequence& sequence, int position);
  int take_slot();
  int take_page();

  bool enabled_, recurrent_;
  int step_rows_;
  int changed_ends_ = 0;  // for how many more prompts a change near the end is expected
  Pool slots_;
  PagePool pages_;
  PrefixTree tree_;
  CopyQueue copies_;
  HostCache host_;
};

}  // namespace sluice
