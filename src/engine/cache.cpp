#include "engine/cache.h"

#include <algorithm>
#include <limits>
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

// An image that has been forgotten gets a new key, and so misses the cache.
constexpr int kKnownImages = 1 << 16;

Prefix prefix_of(const Sequence& sequence, int length) {
  return {sequence.request.cache_salt, sequence.identity().first(length)};
}

Prefix skippable(const Sequence& sequence) { return prefix_of(sequence, sequence.first_needed()); }

// A sequence writes to the page that a match ends in, so it gets a copy of that one.
std::span<const int> shared_pages(const PrefixTree::Match& match) {
  return std::span(match.pages).first(match.length / kPageTokens);
}

}  // namespace

Cache::Cache(const Capacity& capacity, const std::optional<PrefixCosts>& costs, int window)
    : enabled_(costs.has_value()),
      recurrent_(costs && costs->recurrent()),
      step_rows_(costs ? costs->step_rows : 0),
      slots_(capacity.slots),
      pages_(capacity.pages),
      windows_(capacity.window_pages, window, enabled_),
      tree_(costs.value_or(PrefixCosts{}), slots_, pages_),
      host_(capacity, costs.value_or(PrefixCosts{}), copies_),
      image_keys_(kKnownImages) {
  pages_.on_free = [this](int page) { windows_.forget(page); };
  if (capacity.host_pages + capacity.host_slots == 0) return;
  tree_.before_eviction = [this](const Prefix& prefix) { host_.keep(prefix, tree_.match(prefix)); };
}

void Cache::identify(Sequence& sequence) {
  if (!enabled_ || sequence.request.images.empty()) return;
  sequence.keyed_tokens = sequence.tokens;
  for (const auto& [position, picture] : sequence.request.images) {
    std::fill_n(sequence.keyed_tokens.begin() + position, picture->tokens(), key_of(*picture));
  }
}

int Cache::pages_left(const Sequence& sequence, std::span<Sequence* const> leaving) {
  const PrefixTree::Match match = match_of(sequence);
  std::vector<PagePool::Pages> left;
  left.reserve(leaving.size());
  for (const Sequence* other : leaving) left.emplace_back(other->pages);
  const int own_pages = sequence.pages_needed() - match.length / kPageTokens;
  return std::min(pages_.available_if(left, shared_pages(match)) - own_pages, windows_.left(sequence, leaving));
}

std::optional<Sequence::Wait> Cache::find_leader(const Sequence& sequence, std::span<Sequence* const> running) {
  if (!enabled_ || (recurrent_ && !can_snapshot())) return std::nullopt;
  const Prefix wanted = skippable(sequence);
  Sequence* leader = nullptr;
  int longest = 0;
  for (Sequence* other : running) {
    if (other->decoding() || other->request.priority > sequence.request.priority) continue;
    if (other->request.cache_salt != wanted.salt) continue;
    const int shared = std::min(common_length(wanted.tokens, other->identity()), other->length());
    if (shared <= std::max(longest, other->position)) continue;
    leader = other;
    longest = shared;
  }
  if (leader == nullptr || longest - resumes_at(sequence) <= kCheapTokens) return std::nullopt;
  return Sequence::Wait{leader->id, recurrent_ ? plan_snapshot(*leader, longest) : longest};
}

void Cache::start(Sequence& sequence) {
  const Prefix wanted = skippable(sequence);
  const PrefixTree::Match match = match_of(sequence);
  tree_.touch(match);
  host_.touch(wanted);

  const std::span shared = shared_pages(match);
  pages_.use(shared);
  const std::optional<int> last_twin = windows_.resume(sequence, match.pages, match.length);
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
  windows_.extend(sequence);
  if (last_twin) copies_.window_page(*last_twin, windows_.twin_of(sequence.pages[shared.size()]));
  sequence.landmarks = {sequence.position, match.known, sequence.request.fork_position, sequence.prompt_size};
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
  if (pages_.available() <= spare || !windows_.grow(sequence, spare)) return false;
  sequence.pages.push_back(take_page());
  return true;
}

void Cache::assign_pages(Sequence& sequence, Step& step) {
  windows_.extend(sequence);
  for (int& index = sequence.assigned_pages; index < ceil_div(sequence.position, kPageTokens); ++index) {
    const int page = sequence.pages[index];
    step.pages.push_back({sequence.slot, index, page});
    if (index < sequence.window_begin || index >= sequence.window_end) continue;
    step.window_pages.push_back({sequence.slot, index, windows_.twin_of(page)});
  }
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
  windows_.release(sequence);
  const int slot = std::exchange(sequence.slot, kNoSlot);
  const int known = std::min(sequence.position, static_cast<int>(sequence.tokens.size()));
  const bool snapshots = recurrent_ && known > 0 && known == sequence.position;
  if (enabled_ && known > 0) tree_.insert(prefix_of(sequence, known), sequence.pages, snapshots ? slot : kNoSlot);
  if (!snapshots) slots_.give_back(slot);
  pages_.leave(std::exchange(sequence.pages, {}));
  sequence.cuts.clear();
}

void Cache::announce_to(const CacheListener& listener) {
  tree_.announcer = Announcer(listener);
  host_.announce_to([listener](CacheEvent event) {
    event.spilled = true;
    if (event.kind != CacheEvent::Kind::cleared) listener(std::move(event));  // the device's covers both
  });
}

void Cache::reset() {
  tree_.clear();
  host_.clear();
}

void Cache::flush_copies(Step& step) {
  step.state_copies = std::exchange(copies_.states, {});
  step.page_copies = std::exchange(copies_.pages, {});
  step.window_page_copies = std::exchange(copies_.window_pages, {});
}

void Cache::report(EngineStats& stats, int running) const {
  stats.used_pages = pages_.used();
  stats.cached_pages = pages_.only_kept();
  stats.claimed_window_pages = windows_.claimed();
  stats.held_window_pages = windows_.held();
  stats.snapshots = slots_.used() - running;
  stats.spilled_bytes = host_.bytes();
}

// A snapshot is of no use anywhere but at its own position.
PrefixTree::Match Cache::match_of(const Sequence& sequence) {
  PrefixTree::Match match = tree_.match(skippable(sequence));
  const int length = windows_.resumable(match.pages, match.length);
  if (recurrent_ && length < match.length) return {.known = match.known};
  match.length = length;
  return match;
}

// Keys are counted out, since a hash of a token's size could be made to collide with another user's image.
Token Cache::key_of(const image::Picture& picture) {
  if (const auto known = image_keys_.find(picture.digest())) return *known;
  if (last_image_key_ == std::numeric_limits<Token>::min()) {
    reset();
    image_keys_ = image::Recent<Token>(kKnownImages);
    last_image_key_ = 0;
  }
  image_keys_.keep(picture.digest(), std::make_shared<const Token>(--last_image_key_), 1);
  return last_image_key_;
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
