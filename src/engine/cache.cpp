#include "engine/cache.h"

#include <algorithm>
#include <utility>

namespace sluice {
namespace {

// To compute this many tokens again takes about as long as the step that waiting for them, or cutting a prompt after
// them, would add.
constexpr int kCheapTokens = 64;

constexpr int kTailTokens = 32;
constexpr int kFewestBeforeTail = 1024;
constexpr int kStepsBeforeTail = 50;
constexpr int kChangedEndsExpected = 64;

Prefix prefix_of(const Sequence& sequence, int length) {
  return {sequence.request.cache_salt, std::span(sequence.tokens).first(length)};
}

// Rows that have a readout must run, whatever is cached.
Prefix skippable(const Sequence& sequence) { return prefix_of(sequence, sequence.first_readout()); }

// A sequence writes to the page that a match ends in, so it gets a copy of that one.
std::span<const int> shared_pages(const PrefixTree::Match& match) {
  return std::span(match.pages).first(match.length / kPageTokens);
}

}  // namespace

Cache::Cache(const Capacity& capacity, const std::optional<PrefixCosts>& costs)
    : enabled_(costs.has_value()),
      recurrent_(costs && costs->recurrent()),
      step_rows_(costs ? costs->step_rows : 0),
      slots_(capacity.slots),
      pages_(capacity.pages),
      tree_(costs.value_or(PrefixCosts{}), slots_, pages_),
      host_(capacity, costs.value_or(PrefixCosts{}), copies_) {
  if (capacity.host_pages + capacity.host_slots == 0) return;
  tree_.before_eviction = [this](const Prefix& prefix) { host_.keep(prefix, tree_.match(prefix)); };
}

int Cache::pages_left(const Sequence& sequence, std::span<Sequence* const> leaving) {
  const PrefixTree::Match match = tree_.match(skippable(sequence));
  std::vector<PagePool::Pages> left;
  left.reserve(leaving.size());
  for (const Sequence* other : leaving) left.emplace_back(other->pages);
  return pages_.available_if(left, shared_pages(match)) - (sequence.pages_needed() - match.length / kPageTokens);
}

std::optional<Sequence::Wait> Cache::find_leader(const Sequence& sequence, std::span<Sequence* const> running) {
  if (!enabled_ || (recurrent_ && !can_snapshot())) return std::nullopt;
  const Prefix wanted = skippable(sequence);
  Sequence* leader = nullptr;
  int longest = 0;
  for (Sequence* other : running) {
    if (other->decoding() || other->request.priority > sequence.request.priority) continue;
    if (other->request.cache_salt != wanted.salt) continue;
    const int shared = std::min(common_length(wanted.tokens, other->tokens), other->length());
    if (shared <= std::max(longest, other->position)) continue;
    leader = other;
    longest = shared;
  }
  if (leader == nullptr || longest - tree_.match(wanted).length <= kCheapTokens) return std::nullopt;
  return Sequence::Wait{leader->id, recurrent_ ? plan_snapshot(*leader, longest) : longest};
}

void Cache::start(Sequence& sequence) {
  const Prefix wanted = skippable(sequence);
  const PrefixTree::Match match = tree_.match(wanted);
  tree_.touch(match);
  host_.touch(wanted);

  const std::span shared = shared_pages(match);
  pages_.use(shared);
  sequence.pages.assign(shared.begin(), shared.end());
  while (std::ssize(sequence.pages) < sequence.pages_needed()) sequence.pages.push_back(take_page());
  sequence.slot = take_slot();

  // Making room may have evicted the match, but has overwritten nothing on the device.
  sequence.position = host_.restore(wanted, match.length, sequence.pages, sequence.slot);
  if (sequence.position == 0) {
    sequence.position = match.length;
    if (match.length % kPageTokens > 0) copies_.page(match.pages[shared.size()], sequence.pages[shared.size()]);
    if (match.snapshot != kNoSlot) copies_.state(match.snapshot, sequence.slot);
  }
  sequence.last_snapshot = sequence.position;
  if (can_snapshot()) plan_cuts(sequence, match.known);
}

// A cut costs a step, so a prompt is cut where another is known to part from it, or has been seen to. It is also cut
// shortly before its end if the step is as nothing beside the prompt, or if prompts have lately changed at their ends.
void Cache::plan_cuts(Sequence& sequence, int known) {
  const int fork = sequence.request.fork_position;
  if (fork > std::max(sequence.position, kCheapTokens) && fork < sequence.length()) sequence.cuts.insert(fork);
  if (sequence.samples > 0) return;
  if (known - sequence.position > kCheapTokens) {
    plan_snapshot(sequence, known);
    if (sequence.length() - known <= kTailTokens) changed_ends_ = kChangedEndsExpected;
  }
  const int tail = sequence.length() - kTailTokens;
  const int64_t saved = tail - std::max(known, sequence.position);
  if (step_rows_ == 0 || saved < std::max(kFewestBeforeTail, 4 * step_rows_)) return;
  if (changed_ends_ > 0 || saved >= int64_t{kStepsBeforeTail} * step_rows_) plan_snapshot(sequence, tail);
  changed_ends_ = std::max(0, changed_ends_ - 1);
}

bool Cache::grow(Sequence& sequence, int spare) {
  if (pages_.available() <= spare) return false;
  sequence.pages.push_back(take_page());
  return true;
}

void Cache::keep_chunk(Sequence& sequence) {
  if (!enabled_ || sequence.fully_scheduled()) return;  // its release comes before the next step
  // Where a prompt's last chunks end anyway, a snapshot costs only its copy. One of them should precede its last words.
  const bool near_end = sequence.rows_left() <= sequence.chunk + kCheapTokens;
  const bool wanted = sequence.cuts.erase(sequence.position) > 0 ||
                      (near_end && sequence.position - sequence.last_snapshot > kCheapTokens);
  int snapshot = kNoSlot;
  if (wanted && can_snapshot()) {
    snapshot = take_slot();
    copies_.state(sequence.slot, snapshot);
    sequence.last_snapshot = sequence.position;
  }
  tree_.insert(prefix_of(sequence, sequence.position), sequence.pages, snapshot);
}

// The sequence's own slot becomes the snapshot. It covers every row that has been scheduled, which may be one more than
// was needed, and so it can be kept only if the tokens of all those rows have come back.
void Cache::release(Sequence& sequence) {
  const int slot = std::exchange(sequence.slot, kNoSlot);
  const int known = std::min(sequence.position, static_cast<int>(sequence.tokens.size()));
  const bool snapshots = recurrent_ && known > 0 && known == sequence.position;
  if (enabled_ && known > 0) tree_.insert(prefix_of(sequence, known), sequence.pages, snapshots ? slot : kNoSlot);
  if (!snapshots) slots_.give_back(slot);
  pages_.leave(std::exchange(sequence.pages, {}));
  sequence.cuts.clear();
}

void Cache::reset() {
  tree_.clear();
  host_.clear();
}

void Cache::flush_copies(Step& step) {
  step.state_copies = std::exchange(copies_.states, {});
  step.page_copies = std::exchange(copies_.pages, {});
}

void Cache::report(EngineStats& stats, int running) const {
  stats.used_pages = pages_.used();
  stats.cached_pages = pages_.only_kept();
  stats.snapshots = slots_.used() - running;
  stats.spilled_bytes = host_.bytes();
}

// Returns where the snapshot will be: at `position`, or at a cut shortly before it.
int Cache::plan_snapshot(Sequence& sequence, int position) {
  const auto after = sequence.cuts.upper_bound(position);
  if (after != sequence.cuts.begin() && position - *std::prev(after) <= kCheapTokens) return *std::prev(after);
  sequence.cuts.insert(position);
  return position;
}

int Cache::take_slot() {
  if (slots_.free() == 0) tree_.evict_snapshot();
  return slots_.take();
}

int Cache::take_page() {
  if (pages_.free() == 0) tree_.evict_page();
  return pages_.take();
}

}  // namespace sluice
