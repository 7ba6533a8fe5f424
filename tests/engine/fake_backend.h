#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>

#include "backends/reference/step_check.h"
#include "base/error.h"
#include "engine/request.h"
#include "models/model.h"

// A model made of hashes. Its tokens depend on every cached position, on the slot's state, on the seed and on what the
// penalties count, so any slip in the engine's bookkeeping changes them.
namespace sluice::test {

constexpr int kFakeVocabulary = 97;

inline uint64_t hash_of(const std::vector<Token>& tokens, uint64_t hash = 0) {
  for (const Token token : tokens) hash = random_bits(hash, token);
  return hash;
}

// `seen` is what the slot was admitted with, and what it has sampled since.
inline ScoredToken fake_readout(uint64_t context, const Step::Admission& seen, int position,
                                const Step::Readout& readout) {
  Token token = readout.token;
  if (token == kSample) {
    const uint64_t counted = seen.sampling.penalises() ? hash_of(seen.output, ~hash_of(seen.prompt)) : 0;
    token = static_cast<Token>(random_bits(context ^ counted, seen.sampling.seed) % kFakeVocabulary);
    const auto bans = [&](const LogitBias& bias) { return bias.token == token && position < bias.until; };
    while (std::ranges::any_of(seen.biases, bans)) token = (token + 1) % kFakeVocabulary;
  }
  if (readout.top_logprobs == kNoLogprobs) return {.token = token};
  return {.token = token, .rank = static_cast<int>(random_bits(context, token) % 1000) * 100 + readout.top_logprobs};
}

// What the fake model answers to a normalised request, with no engine involved.
inline Update fake_reply(const Request& request) {
  Update reply{.finish = FinishReason::length};
  uint64_t context = 0;
  for (size_t i = 0; i < request.prompt.size(); ++i) {
    if (i > 0 && request.prompt_top_logprobs != kNoLogprobs) {
      reply.prompt_scores.push_back(
          fake_readout(context, {}, 0, {.token = request.prompt[i], .top_logprobs = request.prompt_top_logprobs}));
    }
    context = random_bits(context, request.prompt[i]);
  }
  Step::Admission seen{.sampling = request.sampling, .biases = request.biases, .prompt = request.prompt};
  while (std::ssize(reply.tokens) < request.max_tokens && reply.finish != FinishReason::stop) {
    const int position = static_cast<int>(request.prompt.size() + reply.tokens.size());
    reply.tokens.push_back(fake_readout(context, seen, position, {.top_logprobs = request.top_logprobs}));
    const Token token = seen.output.emplace_back(reply.tokens.back().token);
    context = random_bits(context, token);
    if (std::ranges::count(request.stop_tokens, token) > 0) reply.finish = FinishReason::stop;
  }
  return reply;
}

class FakeExecutor final : public Executor {
 public:
  FakeExecutor(const Capacity& capacity, bool recurrent, std::function<void(const Step&)> on_submit = {})
      : check_(capacity, kFakeVocabulary, recurrent),
        recurrent_(recurrent),
        on_submit_(std::move(on_submit)),
        slots_(capacity.slots),
        cache_(size_t{kPageTokens} * capacity.pages) {}

  void submit(const Step& step) override {
    if (on_submit_) on_submit_(step);
    if (results_.size() >= kStepsInFlight) fail("too many steps are in flight");
    check_(step);
    for (const Step::Copy& copy : step.state_copies) slots_[copy.to].state = slots_[copy.from].state;
    for (const Step::Copy& copy : step.page_copies) {
      std::copy_n(&cache_[copy.from * kPageTokens], kPageTokens, &cache_[copy.to * kPageTokens]);
    }
    for (const Step::Admission& admission : step.admissions) {
      Slot& slot = slots_[admission.slot];
      slot = {.seen = admission, .state = admission.position > 0 ? slot.state : 0};
    }
    for (const Step::PageAssignment& page : step.pages) slots_[page.slot].pages[page.index] = page.page;

    std::vector<std::vector<uint64_t>> contexts;
    const Token* token = step.tokens.data();
    for (const Step::Sequence& sequence : step.sequences) {
      Slot& slot = slots_[sequence.slot];
      uint64_t context = 0;
      contexts.emplace_back();
      for (int position = 0; position < sequence.position + sequence.rows; ++position) {
        const bool has_state = recurrent_ || position > slot.seen.position;
        if (position == sequence.position && has_state && context != slot.state) {
          fail("a slot's state and its pages hold different tokens");
        }
        Token& cached = cache_[slot.pages[position / kPageTokens] * kPageTokens + position % kPageTokens];
        if (position >= sequence.position) cached = *token == kLastSampled ? slot.seen.output.back() : *token;
        context = random_bits(context, cached);
        if (position < sequence.position) continue;
        contexts.back().push_back(context);
        ++token;
      }
      slot.state = context;
    }

    std::vector<ScoredToken>& results = results_.emplace_back();
    for (const Step::Readout& readout : step.readouts) {
      const Step::Sequence& sequence = step.sequences[readout.sequence];
      Step::Admission& seen = slots_[sequence.slot].seen;
      const int position = sequence.position + readout.row + 1;
      results.push_back(fake_readout(contexts[readout.sequence][readout.row], seen, position, readout));
      if (readout.token == kSample) seen.output.push_back(results.back().token);
    }
  }

  std::vector<ScoredToken> collect() override {
    std::vector<ScoredToken> results = results_.at(0);
    results_.pop_front();
    return results;
  }

  const Plan& last_plan() const override { fail("the fake has no plan"); }
  std::vector<double> last_launch_seconds() override { fail("the fake has no plan"); }
  std::vector<float> read(Value /*kept*/) override { fail("the fake has no values"); }

 private:
  struct Slot {
    Step::Admission seen;
    std::map<int, int> pages;
    uint64_t state = 0;
  };

  reference::StepCheck check_;
  bool recurrent_;
  std::function<void(const Step&)> on_submit_;
  std::vector<Slot> slots_;
  std::vector<Token> cache_;
  std::deque<std::vector<ScoredToken>> results_;
};

// Poses as a GPU, so that an engine keeps two steps in flight.
struct FakeBackend final : Backend {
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
    return std::make_unique<FakeExecutor>(capacity, false, on_submit);
  }
};

inline Model fake_model() {
  Model model{.max_positions = 4096};
  model.program.ops.push_back(
      {"embed", op::Embed{synthetic_matrix("table", WeightFormat::f32, kFakeVocabulary, 16, 1)}});
  return model;
}

}  // namespace sluice::test
