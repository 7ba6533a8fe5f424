#include "ops/harness/script.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sluice::test {
namespace {

constexpr int kPages = 277;  // prime, so that any stride visits every page
constexpr int kHostSlots = 2;
constexpr int kMostSequences = 130;

}  // namespace

std::vector<uint32_t> Story::mask(int position, int vocab_size) const {
  std::vector<uint32_t> words(mask_words(vocab_size));
  for (size_t i = 0; i < words.size(); ++i) words[i] = random_bits(random_bits(~admission.sampling.seed, position), i);
  if (position < std::ssize(text)) words[text[position] / 32] |= 1U << text[position] % 32;
  return words;
}

Script::Script(const Program& program) : tokens_(program.vocab_size()) {
  std::iota(tokens_.begin(), tokens_.end(), 0);
  uses_ = {.window = program.window(),
           .feature_width = program.feature_width,
           .token_types = program.token_types(),
           .conditions = program.condition_types * program.condition_width,
           .only_features = std::holds_alternative<op::Features>(program.ops.front().kind),
           .pools = program.pooled_width() > 0};
  for (const Op& op : program.ops) {
    const auto* attention = std::get_if<op::Attention>(&op.kind);
    uses_.shifts |= attention != nullptr && !attention->axes.empty();
  }
}

void Script::admit(const Step::Admission& admission) {
  vacate(admission.slot);
  next_.admissions.push_back(admission);
}

void Script::admit(int slot, const Story& story) {
  vacate(slot);
  slots_[slot] = {.running = false, .story = std::make_shared<Story>(story)};
}

Script::SlotState& Script::fork(int from, int to) {
  vacate(to);
  const SlotState& source = slots_[from];
  const auto end = source.pages.begin() + ceil_div(source.length, kPageTokens);
  SlotState& copy = slots_[to];
  copy = {.length = source.length, .pages = {source.pages.begin(), end}, .running = false, .story = source.story};
  for (const auto& [index, page] : source.window_pages) {
    next_.window_page_copies.push_back({page, copy.window_pages[index] = take_window_page()});
  }
  return copy;
}

void Script::spill(int from, int to) {
  SlotState& copy = fork(from, to);
  const int host_slot = slots_.rbegin()->first + 1 + spills_++ % kHostSlots;
  next_.state_copies.insert(next_.state_copies.end(), {{from, host_slot}, {host_slot, to}});
  const int first = kPages + spilled_pages_;
  for (const int page : copy.pages) next_.page_copies.push_back({page, kPages + spilled_pages_++});
  for (int i = 0; i < std::ssize(copy.pages); ++i) {
    copy.pages[i] = take_page();
    next_.page_copies.push_back({first + i, copy.pages[i]});
  }
}

void Script::snapshot(int from, int to) {
  SlotState& copy = fork(from, to);
  next_.state_copies.push_back({from, to});
  if (copy.length % kPageTokens == 0) return;
  next_.page_copies.push_back({copy.pages.back(), take_page()});
  copy.pages.back() = next_.page_copies.back().to;
}

void Script::vacate(int slot) {
  const SlotState old = std::exchange(slots_[slot], {});
  for (const auto& [index, page] : old.window_pages) free_window_pages_.push_back(page);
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

int Script::take_window_page() {
  if (free_window_pages_.empty()) return window_pages_taken_++;
  const int page = free_window_pages_.back();
  free_window_pages_.pop_back();
  return page;
}

// Leaves a slot the window pages that rows at positions [first, end) need.
void Script::slide(int slot, int first, int end) {
  std::map<int, int>& pages = slots_[slot].window_pages;
  const int oldest = std::max(0, first + 1 - uses_.window) / kPageTokens;
  for (; !pages.empty() && pages.begin()->first < oldest; pages.erase(pages.begin())) {
    free_window_pages_.push_back(pages.begin()->second);
  }
  for (int index = oldest; index < ceil_div(end, kPageTokens); ++index) {
    if (!pages.contains(index)) next_.window_pages.push_back({slot, index, pages[index] = take_window_page()});
  }
}

void Script::annotate(Step& step) {
  const bool plain = steps_.size() % 3 == 2;  // a step may leave out shifts and types
  step.conditions = random_.several(uses_.conditions, -1.5F, 1.5F);
  int first_row = 0;
  for (int i = 0; i < std::ssize(step.sequences); first_row += step.sequences[i++].rows) {
    const Step::Sequence& sequence = step.sequences[i];
    for (int row = 0; row < sequence.rows && !plain; ++row) {
      if (uses_.token_types > 0) step.types.push_back(random_.below(uses_.token_types));
      if (uses_.shifts && uses_.conditions > 0) {
        step.coordinates.push_back({random_.between(0, 900), random_.between(-9, 41), random_.between(-9, 41)});
      } else if (uses_.shifts) {
        step.shifts.push_back({-random_.below(90), random_.below(90), random_.below(90) - 45});
      }
    }
    if (uses_.feature_width > 0 && sequence.drafts == 0 && (uses_.only_features || i % 3 != 1)) {
      const int skipped = uses_.only_features ? 0 : sequence.rows / 3, rows = sequence.rows - 2 * skipped;
      const auto values = std::make_shared<std::vector<float>>(rows * uses_.feature_width);
      for (float& value : *values) value = std::round(random_.normal() * 32) / 32;
      step.features.push_back({first_row + skipped, rows, {values, values->data()}});
    }
    if (!uses_.pools) continue;
    const int cut = i % 2 * sequence.rows / 4;
    if (cut > 0) step.pools.push_back({.sequence = i, .rows = cut, .each = true});
    step.pools.push_back({.sequence = i, .row = cut, .rows = sequence.rows - cut, .each = plain});
  }
}

void Script::resume(int slot) {
  const SlotState& state = slots_[slot];
  Step::Admission& admission = next_.admissions.emplace_back(state.story ? state.story->admission : Step::Admission{});
  admission.slot = slot;
  admission.position = state.length;
  if (state.story && admission.sampling.penalises()) {
    const auto text = state.story->text.begin();
    admission.prompt.assign(text, text + state.story->prompt_size);
    admission.output.assign(text + state.story->prompt_size,
                            text + std::max(state.story->prompt_size, state.length + 1));
  }
  for (int i = 0; i < std::ssize(state.pages); ++i) next_.pages.push_back({slot, i, state.pages[i]});
  for (const auto& [index, page] : state.window_pages) next_.window_pages.push_back({slot, index, page});
}

// Fills in the rows, guess and readouts of the step's newest sequence, and takes back the drafts that will be rejected.
void Script::tell(const Chunk& chunk, Notes& notes) {
  SlotState& slot = slots_[chunk.slot];
  const Story& story = *slot.story;
  Step::Sequence& sequence = next_.sequences.back();
  const int vocab_size = static_cast<int>(tokens_.size());
  const int last = slot.length - 1 - chunk.drafts;  // the position before the drafts
  for (int position = last + 1 - chunk.rows; position <= last; ++position) {
    next_.tokens.push_back(slot.sampled ? kLastSampled : story.text.at(position));
  }
  next_.tokens.resize(next_.tokens.size() + chunk.drafts, kDraft);
  if (last + 1 < story.prompt_size) return;

  if (chunk.guessed > 0) {
    sequence.guess.position = std::max(0, last - random_.below(kMaxDrafts + 1));
    sequence.guess.tokens.assign(&story.text.at(sequence.guess.position), &story.text.at(last + chunk.guessed + 1));
    const size_t wrong = last - sequence.guess.position + (chunk.astray ? 0 : chunk.right + 1);
    if (wrong < sequence.guess.tokens.size()) ++sequence.guess.tokens[wrong] %= vocab_size;
  }
  const auto stops = [&](int position) {
    return std::ranges::count(story.admission.stops, story.text.at(position)) > 0;
  };
  int accepted = 0;
  while (accepted < chunk.right && !stops(last + accepted) && !stops(last + accepted + 1)) ++accepted;
  for (int i = 0; i <= chunk.drafts; ++i) {
    next_.readouts.push_back({.sequence = static_cast<int>(next_.sequences.size()) - 1,
                              .row = chunk.rows - 1 + i,
                              .top_logprobs = chunk.slot % 4 - 1,
                              .masked = story.masked});
    notes.samples.push_back(i <= accepted ? story.text.at(last + i + 1) : kRejected);
    if (story.masked) std::ranges::copy(story.mask(last + i + 1, vocab_size), std::back_inserter(notes.masks));
  }
  slot.sampled = true;
  slot.rejected = chunk.drafts - accepted;
  slot.length -= slot.rejected;
}

Step& Script::step(std::vector<Chunk> chunks) {
  std::stable_partition(chunks.begin(), chunks.end(), [](const Chunk& chunk) { return chunk.rows == 1; });
  Step& step = next_;
  Notes& notes = notes_.emplace_back();
  for (const Chunk& chunk : chunks) {
    if (!slots_.contains(chunk.slot)) admit({.slot = chunk.slot});
    SlotState& slot = slots_[chunk.slot];
    if (!std::exchange(slot.running, true)) resume(chunk.slot);
    step.sequences.push_back(
        {chunk.slot, slot.length + slot.rejected, chunk.rows + chunk.drafts, chunk.drafts, chunk.drafted});
    slot.length += chunk.rows + chunk.drafts;
    while (std::ssize(slot.pages) < ceil_div(slot.length + slot.rejected, kPageTokens)) {
      step.pages.push_back({chunk.slot, static_cast<int>(slot.pages.size()), take_page()});
      slot.pages.push_back(step.pages.back().page);
    }
    if (uses_.window > 0) slide(chunk.slot, slot.length - chunk.rows - chunk.drafts, slot.length + slot.rejected);
    if (slot.story) {
      tell(chunk, notes);
      continue;
    }
    const bool follows_sample = std::exchange(slot.sampled, false) && chunk.rows == 1;
    for (int row = 0; row < chunk.rows; ++row) {
      step.tokens.push_back(follows_sample ? kLastSampled : tokens_[random_.below(static_cast<int>(tokens_.size()))]);
    }
  }
  annotate(step);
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
  Capacity capacity{.slots = slots_.rbegin()->first + 1,
                    .pages = kPages,
                    .host_slots = std::min(spills_, kHostSlots),
                    .host_pages = spilled_pages_,
                    .window_pages = window_pages_taken_};
  for (const Step& step : steps_) {
    capacity.rows = std::max(capacity.rows, static_cast<int>(step.tokens.size()));
    capacity.readouts = std::max(capacity.readouts, static_cast<int>(step.readouts.size()));
    for (const Step::Sequence& sequence : step.sequences) {
      capacity.context = std::max(capacity.context, sequence.position + sequence.rows);
      capacity.drafts = std::max(capacity.drafts, sequence.drafts);
    }
  }
  // As an engine sizes it: every slot can bring a row and have it sampled.
  capacity.rows = std::max(capacity.rows, capacity.slots);
  capacity.readouts = std::max(capacity.readouts, capacity.slots);
  return capacity;
}

}  // namespace sluice::test
