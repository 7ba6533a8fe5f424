#pragma once

#include <deque>
#include <functional>
#include <map>

#include "backends/reference/step_check.h"
#include "tiny_model.h"

namespace sluice::test {

// Runs the fake model by the rules of runtime/step.h.
class FakeExecutor final : public Executor {
 public:
  double accuracy = 0.7;  // of each draft of its drafter

  FakeExecutor(const Capacity& capacity, const FakeKind& kind, std::function<void(const Step&)> on_submit = {})
      : check_(capacity, described(kind)),
        kind_(kind),
        on_submit_(std::move(on_submit)),
        slots_(capacity.slots + capacity.host_slots),
        cache_(size_t{kPageTokens} * (capacity.pages + capacity.host_pages)),
        window_cache_(size_t{kPageTokens} * capacity.window_pages) {}

  void submit(const Step& step) override {
    if (on_submit_) on_submit_(step);
    if (results_.size() >= kStepsInFlight || awaits_masks_) fail("a step came too soon");
    check_(step);
    step_ = step;
    update_slots();
    starts_.clear();
    Token* row = step_.tokens.data();
    for (const Step::Sequence& sequence : step.sequences) {
      const Slot& slot = slots_[sequence.slot];
      if (*row == kLastSampled) *row = slot.seen.output.back();
      starts_.push_back(recall(sequence));
      draft(sequence, {row, static_cast<size_t>(sequence.rows)});
      row += sequence.rows;
    }
    awaits_masks_ = std::ranges::any_of(step.readouts, &Step::Readout::masked);
    if (!awaits_masks_) run({});
  }

  std::vector<Token> await_drafts() override {
    if (!awaits_masks_ || !results_.empty()) fail("drafts were awaited out of turn");
    return step_.tokens;
  }

  void supply_masks(std::span<const uint32_t> masks) override {
    if (!std::exchange(awaits_masks_, false) || !results_.empty()) fail("masks came out of turn");
    if (masks.size() != Mask().size() * std::ranges::count(step_.readouts, true, &Step::Readout::masked)) {
      fail("each masked readout needs a mask");
    }
    run(masks);
  }

  std::vector<ScoredToken> collect() override {
    std::vector<ScoredToken> results = results_.at(0);
    results_.pop_front();
    collected_vectors_ = vectors_.front();
    vectors_.pop_front();
    return results;
  }

  std::vector<float> take_vectors() override { return std::move(collected_vectors_); }

  const Plan& last_plan() const override { fail("the fake has no plan"); }
  std::vector<double> last_launch_seconds() override { fail("the fake has no plan"); }
  std::vector<float> read(Value /*kept*/) override { fail("the fake has no values"); }

 private:
  struct Slot {
    Step::Admission seen;
    std::map<int, int> pages, window_pages;
    int length = 0;
    uint64_t state = 0;
  };

  Token& cached(const Slot& slot, int position) {
    return cache_[slot.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens];
  }

  Token& windowed(const Slot& slot, int position) {
    return window_cache_[slot.window_pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens];
  }

  static Program described(const FakeKind& kind) {
    Program program = tiny_model(kind);
    program.drafter.emplace();
    program.feature_width = kFakeWidth;
    return program;
  }

  Token blended(int row) const {
    float feature = 0;
    for (const Step::Features& run : step_.features) {
      const int index = row - run.first_row;
      if (index >= 0 && index < run.rows) feature = run.values.get()[index * kFakeWidth];
    }
    return blend(step_.tokens[row], feature, step_.shifts.empty() ? Step::Shift{} : step_.shifts[row],
                 step_.types.empty() ? 0 : step_.types[row]);
  }

  void update_slots() {
    for (const Step::Copy& copy : step_.window_page_copies) {
      std::copy_n(&window_cache_.at(copy.from * kPageTokens), kPageTokens, &window_cache_.at(copy.to * kPageTokens));
    }
    for (const Step::Copy& copy : step_.state_copies) slots_.at(copy.to).state = slots_.at(copy.from).state;
    for (const Step::Copy& copy : step_.page_copies) {
      std::copy_n(&cache_.at(copy.from * kPageTokens), kPageTokens, &cache_.at(copy.to * kPageTokens));
    }
    for (const Step::Admission& admission : step_.admissions) {
      Slot& slot = slots_[admission.slot];
      slot = {.seen = admission, .length = admission.position, .state = admission.position > 0 ? slot.state : 0};
    }
    for (const Step::PageAssignment& page : step_.pages) slots_[page.slot].pages[page.index] = page.page;
    for (const auto& page : step_.window_pages) slots_[page.slot].window_pages[page.index] = page.page;
  }

  FakeContext recall(const Step::Sequence& sequence) {
    const Slot& slot = slots_[sequence.slot];
    if (sequence.position < slot.length || sequence.position > slot.length + (sequence.decodes() ? kMaxDrafts : 0)) {
      fail("a sequence's position is no bound of where its slot ended");
    }
    FakeContext context;
    while (context.length < slot.length) context.push(cached(slot, context.length));
    for (int position = slot.length - 1; position > std::max(slot.length - kind_.window, -1); --position) {
      if (windowed(slot, position) != cached(slot, position)) fail("a slot's two kinds of pages hold different tokens");
    }
    if ((kind_.recurrent || slot.length > slot.seen.position) && context.hash != slot.state) {
      fail("a slot's state and its pages hold different tokens");
    }
    return context;
  }

  void draft(const Step::Sequence& sequence, std::span<Token> rows) const {
    if (sequence.drafts == 0) return;
    FakeContext context = starts_.back();
    Step::Admission seen = slots_[sequence.slot].seen;
    const bool guessed = sequence.guess.at(context.length) == rows[0];
    for (int i = 1; i <= sequence.drafts; ++i) {
      context.push(rows[i - 1]);
      rows[i] = rows[i - 1];
      if (guessed && sequence.guess.at(context.length) != kDraft) {
        rows[i] = sequence.guess.at(context.length);
      } else if (i <= sequence.drafted) {
        const int miss = happens(accuracy, random_bits(context.hash, 1234)) ? 0 : 1;
        rows[i] = (fake_readout(context, seen, {}).token + miss) % kFakeVocabulary;
      }
      seen.output.push_back(rows[i]);
    }
  }

  void run(std::span<const uint32_t> masks) {
    std::vector<ScoredToken>& results = results_.emplace_back();
    std::vector<float>& vectors = vectors_.emplace_back();
    const Token* token = step_.tokens.data();
    auto readout = step_.readouts.begin();
    for (int index = 0; index < std::ssize(step_.sequences); ++index) {
      const Step::Sequence& sequence = step_.sequences[index];
      Slot& slot = slots_[sequence.slot];
      const auto stops = [&](Token which) { return std::ranges::count(slot.seen.stops, which) > 0; };
      FakeContext context = starts_[index];
      bool kept = true;
      std::vector<float> pooled;
      for (int row = 0; row < sequence.rows; ++row, ++token) {
        if (row > 0 && sequence.drafts > 0)
          kept &= *token == results.back().token && !stops(*token) && !stops(token[-1]);
        const Token input = blended(static_cast<int>(token - step_.tokens.data()));
        cached(slot, starts_[index].length + row) = input;
        if (kind_.window > 0) windowed(slot, starts_[index].length + row) = input;
        if (kept) context.push(input);
        pooled.push_back(context.pooled());
        if (readout == step_.readouts.end() || readout->sequence != index || readout->row != row) continue;
        results.push_back({kRejected});
        if (kept) results.back() = fake_readout(context, slot.seen, *readout, readout->masked ? masks.data() : nullptr);
        if (kept && readout->token == kSample) slot.seen.output.push_back(results.back().token);
        if (readout++->masked) masks = masks.subspan(Mask().size());
      }
      for (const Step::Pool& pool : step_.pools) {
        if (pool.sequence != index) continue;
        std::vector<float> own(pooled.begin() + pool.row, pooled.begin() + pool.row + pool.rows);
        if (!pool.each) own = {std::accumulate(own.begin(), own.end(), 0.0F) / static_cast<float>(pool.rows)};
        for (const float value : own) vectors.insert(vectors.end(), kFakeWidth, value);
      }
      check_.reject(sequence.slot, starts_[index].length + sequence.rows - context.length);
      slot.length = context.length;
      slot.state = context.hash;
    }
  }

  reference::StepCheck check_;
  FakeKind kind_;
  std::function<void(const Step&)> on_submit_;
  std::vector<Slot> slots_;
  std::vector<Token> cache_, window_cache_;
  Step step_;                        // the last, with its tokens resolved
  std::vector<FakeContext> starts_;  // of its sequences
  bool awaits_masks_ = false;
  std::deque<std::vector<ScoredToken>> results_;
  std::deque<std::vector<float>> vectors_;
  std::vector<float> collected_vectors_;
};

// Poses as a GPU, so that an engine keeps two steps in flight.
struct FakeBackend : Backend {
  Hardware device{.name = "fake", .device = Device::cuda, .total_bytes = 1 << 20, .free_bytes = 1 << 20};
  MemoryNeeds needs{.weights = 1000, .workspace = 1000, .per_slot = 100, .per_page = 1000};
  std::function<void(const Step&)> on_submit;
  mutable int loads = 0;

  Hardware hardware() const override { return device; }

  // A row costs a million operations, and a thousand more for each position before it.
  Plan plan(const Program& /*program*/, const Precision& /*precision*/, const StepShape& shape) const override {
    return {.shape = shape, .launches = {{.flops = shape.rows() * (1e6 + 1e3 * shape.context)}}};
  }

  MemoryNeeds memory(const Program& /*program*/, const Precision& /*precision*/,
                     const Capacity& /*capacity*/) const override {
    return needs;
  }

  std::unique_ptr<Executor> load(const Program& /*program*/, const Precision& /*precision*/,
                                 const Capacity& capacity) const override {
    ++loads;
    return std::make_unique<FakeExecutor>(capacity, FakeKind{}, on_submit);
  }
};

}  // namespace sluice::test
