#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/host_cache.h"
#include "engine/prefix_tree.h"
#include "engine/sequence.h"
#include "engine/stats.h"
#include "engine/window_pages.h"
#include "image/recent.h"
#include "runtime/backend.h"

namespace sluice {

// Gives sequences their slots and pages. With prefix caching it starts each after the longest prefix that has been
// computed, and keeps what they compute until a sequence needs the memory.
//
// Steps run in order, so a prefix can be used from the step after the one that computes it, and memory can be given
// away as soon as the last copy from it has been queued.
class Cache {
 public:
  // Without `costs` nothing is kept. `window` is as Program::window.
  Cache(const Capacity& capacity, const std::optional<PrefixCosts>& costs, int window);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;

  // Makes the images of a new sequence part of its identity.
  void identify(Sequence& sequence);

  // The sequence would start here, or later.
  int resumes_at(const Sequence& sequence) { return match_of(sequence).length; }

  // How many pages would be left, or lacking, if `leaving` were released and `sequence` started.
  int pages_left(const Sequence& sequence, std::span<Sequence* const> leaving);

  // If it is worth waiting for one of `running` to compute a head that they share, arranges for that to be kept.
  std::optional<Sequence::Wait> find_leader(const Sequence& sequence, std::span<Sequence* const> running);

  // Needs a slot that is not running, and pages_left(sequence, {}) >= 0.
  void start(Sequence& sequence);

  // Adds a page, unless running sequences would leave fewer than `spare` then.
  bool grow(Sequence& sequence, int spare = 0);

  // Tells the executor of the pages that the rows just scheduled need.
  void assign_pages(Sequence& sequence, Step& step);

  WindowPages& windows() { return windows_; }

  // Keeps what the sequence will have computed after the chunk of prefill that has just been scheduled.
  void keep_chunk(Sequence& sequence);

  void release(Sequence& sequence);

  void announce_to(const CacheListener& listener);

  // Forgets every prefix.
  void reset();

  // Moves the copies that must precede a step into it.
  void flush_copies(Step& step);

  void report(EngineStats& stats, int running) const;

 private:
  bool can_snapshot() const { return recurrent_ && slots_.free() + tree_.snapshots() > 0; }
  PrefixTree::Match match_of(const Sequence& sequence);
  Token key_of(const image::Picture& picture);
  void plan_cuts(Sequence& sequence, int known);
  int plan_snapshot(Sequence& sequence, int position);
  int take_slot();
  int take_page();

  bool enabled_, recurrent_;
  int step_rows_;
  int changed_ends_ = 0;  // for how many more prompts a change near the end is expected
  Pool slots_;
  PagePool pages_;
  WindowPages windows_;
  PrefixTree tree_;
  CopyQueue copies_;
  HostCache host_;
  image::Recent<Token> image_keys_;  // by digest
  Token last_image_key_ = 0;
};

}  // namespace sluice
