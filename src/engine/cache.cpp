#include "engine/cache.h"

#include <algorithm>
#include <utility>

namespace sluice {
namespace {

// To compute this many tokens again takes about as long as the step that waiting for them, or cutting a prompt after
// them, would add.
constexpr int kCheapTokens = 64;

Prefix prefix_of(const Sequence& sequence, int length) {
  return {sequence.request.cache_salt, std::span(sequence.tokens).first(length)};
}

// Rows that have a readout must run, whatever is cached.
Prefix skippable(const Sequence& sequence) { return prefix_of(sequence, sequence.first_readout()); }

// A sequence writes to the page that a match ends in, so it gets a copy of that one.
std::span<const int> shared_pages(const PrefixTree::Match& match) {
  return std::span(match.pages).first(match.length / kPageTokens);
}

// Eviction may hand a sequence the very slot or page that it was to get a copy of.
void queue_copy(std::vector<Step::Copy>& copies, int from, int to) {
  if (from != to) copies.push_back({from, to});
}

}  // namespace

Cache::Cache(const Capacity& capacity, const std::optional<PrefixCosts>& costs)
    : enabled_(costs.has_value()),
      recurrent_(costs && costs->recurrent()),
      slots_(capacity.slots),
      pages_(capacity.pages),
      tree_(costs.value_or(PrefixCosts{}), slots_, pages_) {}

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
  const PrefixTree::Match match = tree_.match(skippable(sequence));
  tree_.touch(match);
  sequence.position = sequence.last_snapshot = match.length;

  const std::span shared = shared_pages(match);
  pages_.use(shared);
  sequence.pages.assign(shared.begin(), shared.end());
  while (std::ssize(sequence.pages) < sequence.pages_needed()) sequence.pages.push_back(take_page());
  if (match.pages.size() > shared.size()) queue_copy(page_copies_, match.pages.back(), sequence.pages[shared.size()]);
  sequence.slot = take_slot();
  if (match.snapshot != kNoSlot) queue_copy(state_copies_, match.snapshot, sequence.slot);

  // A cut costs a step, so a prompt is cut only where another is known to part from it, or has been seen to.
  if (!can_snapshot()) return;
  const int fork = sequence.request.fork_position;
  if (fork > std::max(match.length, kCheapTokens) && fork < sequence.length()) sequence.cuts.insert(fork);
  if (sequence.samples == 0 && match.known - match.length > kCheapTokens) plan_snapshot(sequence, match.known);
}

bool Cache::grow(Sequence& sequence) {
  if (pages_.available() == 0) return false;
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
    queue_copy(state_copies_, sequence.slot, snapshot);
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

void Cache::flush_copies(Step& step) {
  step.state_copies = std::exchange(state_copies_, {});
  step.page_copies = std::exchange(page_copies_, {});
}

void Cache::report(EngineStats& stats, int running) const {
  stats.used_pages = pages_.used();
  stats.cached_pages = pages_.only_kept();
  stats.snapshots = slots_.used() - running;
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
