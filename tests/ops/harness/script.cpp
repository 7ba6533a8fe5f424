#include "ops/harness/script.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sluice::test {
namespace {

constexpr int kPages = 251;  // prime, so that any stride visits every page
constexpr int kMostSequences = 130;

}  // namespace

Script::Script(const Program& program) : tokens_(program.vocab_size()) { std::iota(tokens_.begin(), tokens_.end(), 0); }

void Script::admit(const Step::Admission& admission) {
  vacate(admission.slot);
  next_.admissions.push_back(admission);
}

void Script::snapshot(int from, int to) {
  vacate(to);
  SlotState& copy = slots_[to] = {.length = slots_[from].length, .pages = slots_[from].pages, .running = false};
  next_.state_copies.push_back({from, to});
  if (copy.length % kPageTokens == 0) return;
  next_.page_copies.push_back({copy.pages.back(), take_page()});
  copy.pages.back() = next_.page_copies.back().to;
}

void Script::vacate(int slot) {
  const SlotState old = std::exchange(slots_[slot], {});
  for (const int page : old.pages) {
    const auto shares = [&](const auto& other) { return std::ranges::count(other.second.pages, page) > 0; };
    if (std::ranges::none_of(slots_, shares)) free_pages_.push_back(page);
  }
}

int Script::take_page() {
  if (free_pages_.empty()) return (97 * pages_taken_++ + 11) % kPages;
  const int page = free_pages_.back();
  free_pages_.pop_back();
  return page;
}

Step& Script::step(std::vector<Chunk> chunks) {
  std::stable_partition(chunks.begin(), chunks.end(), [](const Chunk& chunk) { return chunk.rows == 1; });
  Step& step = next_;
  for (const Chunk& chunk : chunks) {
    if (!slots_.contains(chunk.slot)) admit({.slot = chunk.slot});
    SlotState& slot = slots_[chunk.slot];
    if (!std::exchange(slot.running, true)) {
      step.admissions.push_back({.slot = chunk.slot, .position = slot.length});
      for (int i = 0; i < std::ssize(slot.pages); ++i) step.pages.push_back({chunk.slot, i, slot.pages[i]});
    }
    step.sequences.push_back({chunk.slot, slot.length, chunk.rows});
    slot.length += chunk.rows;
    while (std::ssize(slot.pages) < ceil_div(slot.length, kPageTokens)) {
      step.pages.push_back({chunk.slot, static_cast<int>(slot.pages.size()), take_page()});
      slot.pages.push_back(step.pages.back().page);
    }
    const bool follows_sample = std::exchange(slot.sampled, false) && chunk.rows == 1;
    for (int row = 0; row < chunk.rows; ++row) {
      step.tokens.push_back(follows_sample ? kLastSampled : tokens_[random_.below(static_cast<int>(tokens_.size()))]);
    }
  }
  return steps_.emplace_back(std::exchange(next_, {}));
}

void Script::decode(int count) {
  std::vector<Chunk> chunks;
  for (const auto& [slot, state] : slots_) {
    if (state.running) chunks.push_back({slot});
  }
  for (int i = 0; i < count; ++i) {
    // The order of sequences changes from step to step, so that a row cannot be mistaken for a slot.
    std::rotate(chunks.begin(), chunks.begin() + 1, chunks.end());
    step(chunks);
  }
}

void Script::sweep(const std::vector<int>& row_counts) {
  for (const int rows : row_counts) {
    admit({.slot = 0});
    step({{0, rows}});
    if (rows == 1 || rows > kMostSequences) continue;
    std::vector<Chunk> chunks;
    for (int slot = 0; slot < rows; ++slot) {
      admit({.slot = slot});
      chunks.push_back({slot});
    }
    step(chunks);
  }
}

void Script::sample(int top_logprobs) {
  Step& step = steps_.back();
  for (int i = 0; i < std::ssize(step.sequences); ++i) {
    step.readouts.push_back({.sequence = i, .row = step.sequences[i].rows - 1, .top_logprobs = top_logprobs});
    slots_[step.sequences[i].slot].sampled = true;
  }
}

Capacity Script::capacity() const {
  Capacity capacity{.slots = slots_.rbegin()->first + 1, .pages = kPages};
  for (const Step& step : steps_) {
    capacity.rows = std::max(capacity.rows, static_cast<int>(step.tokens.size()));
    capacity.readouts = std::max(capacity.readouts, static_cast<int>(step.readouts.size()));
    for (const Step::Sequence& sequence : step.sequences) {
      capacity.context = std::max(capacity.context, sequence.position + sequence.rows);
    }
  }
  // As an engine sizes it: every slot can bring a row and have it sampled.
  capacity.rows = std::max(capacity.rows, capacity.slots);
  capacity.readouts = std::max(capacity.readouts, capacity.slots);
  return capacity;
}

}  // namespace sluice::test
