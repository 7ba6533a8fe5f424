#pragma once

#include <algorithm>
#include <array>

#include "base/error.h"
#include "engine/request.h"
#include "models/model.h"

// A model made of hashes. Its tokens depend on every cached position, on the slot's state, on the seed and on what the
// penalties count, so any slip in the engine's bookkeeping changes them. It takes `min_p` for the chance that a token
// repeats the fifth before it, which gives n-gram drafts something to find.
namespace sluice::test {

constexpr int kFakeVocabulary = 97;
using Mask = std::array<uint32_t, mask_words(kFakeVocabulary)>;

inline uint64_t hash_of(const std::vector<Token>& tokens, uint64_t hash = 0) {
  for (const Token token : tokens) hash = random_bits(hash, token);
  return hash;
}

inline bool happens(double chance, uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53 < chance; }

// All the tokens up to a position.
struct FakeContext {
  uint64_t hash = 0;
  int length = 0;
  std::array<Token, 5> recent{};

  void push(Token token) {
    hash = random_bits(hash, token);
    recent[length++ % recent.size()] = token;
  }
};

// `seen` is what the slot was admitted with, and what it has sampled since. If all is banned, the sample is any token.
inline ScoredToken fake_readout(const FakeContext& context, const Step::Admission& seen, const Step::Readout& readout,
                                const uint32_t* mask = nullptr) {
  Token token = readout.token;
  if (token == kSample) {
    const uint64_t counted = seen.sampling.penalises() ? hash_of(seen.output, ~hash_of(seen.prompt)) : 0;
    const uint64_t bits = random_bits(context.hash ^ counted, seen.sampling.seed);
    token = happens(seen.sampling.min_p, bits) ? context.recent[context.length % context.recent.size()]
                                               : static_cast<Token>(bits % kFakeVocabulary);
    const auto bans = [&](const LogitBias& bias) { return bias.token == token && context.length < bias.until; };
    const auto masked = [&] { return mask != nullptr && (mask[token / 32] >> (token % 32) & 1) == 0; };
    for (int i = 0; i < kFakeVocabulary && (masked() || std::ranges::any_of(seen.biases, bans)); ++i) {
      token = (token + 1) % kFakeVocabulary;
    }
  }
  if (readout.top_logprobs == kNoLogprobs) return {.token = token};
  return {.token = token,
          .rank = static_cast<int>(random_bits(context.hash, token) % 1000) * 100 + readout.top_logprobs};
}

// Forbids a quarter of the tokens, by a hash of all the output, except in every fourth stretch of it.
class FakeConstraint final : public Constraint {
 public:
  static constexpr int kNever = -1;

  // Each after so many tokens.
  int allows_nothing_at = kNever;
  int throws_at = kNever;

  std::unique_ptr<Constraint> clone() const override { return std::make_unique<FakeConstraint>(*this); }

  bool fill(std::span<uint32_t> mask) override {
    if (size() == throws_at) fail("it was told to");
    if (is_free()) return false;
    std::ranges::fill(mask, 0);
    for (Token token = 0; token < kFakeVocabulary; ++token) mask[token / 32] |= uint32_t{allows(token)} << token % 32;
    return true;
  }

  bool accept(Token token) override {
    if (!allows(token)) return false;
    hashes_.push_back(random_bits(hashes_.back(), token));
    return true;
  }

  void roll_back(int count) override { hashes_.resize(hashes_.size() - count); }

 private:
  int size() const { return static_cast<int>(hashes_.size()) - 1; }
  bool is_free() const { return size() / 6 % 4 == 1 && size() != allows_nothing_at; }

  bool allows(Token token) const {
    return is_free() || (size() != allows_nothing_at && random_bits(~hashes_.back(), token) % 4 > 0);
  }

  std::vector<uint64_t> hashes_{0};
};

// What the fake model answers to a normalised request, with no engine involved.
inline Update fake_reply(const Request& request) {
  Update reply{.finish = FinishReason::length};
  FakeContext context;
  for (const Token token : request.prompt) {
    if (context.length > 0 && request.prompt_top_logprobs != kNoLogprobs) {
      reply.prompt_scores.push_back(
          fake_readout(context, {}, {.token = token, .top_logprobs = request.prompt_top_logprobs}));
    }
    context.push(token);
  }
  Step::Admission seen{.sampling = request.sampling, .biases = request.biases, .prompt = request.prompt};
  const std::unique_ptr<Constraint> constraint = request.constraint ? request.constraint->clone() : nullptr;
  while (std::ssize(reply.tokens) < request.max_tokens && reply.finish == FinishReason::length) {
    Mask mask{};
    const bool masked = constraint && constraint->fill(mask);
    if (masked && mask == Mask{}) {
      reply.finish = FinishReason::error;
      break;
    }
    reply.tokens.push_back(
        fake_readout(context, seen, {.top_logprobs = request.top_logprobs}, masked ? mask.data() : nullptr));
    const Token token = seen.output.emplace_back(reply.tokens.back().token);
    context.push(token);
    if (constraint) constraint->accept(token);
    if (std::ranges::count(request.stop_tokens, token) > 0) reply.finish = FinishReason::stop;
  }
  return reply;
}

inline Model fake_model() {
  Model model{.max_positions = 4096};
  model.program.ops.push_back(
      {"embed", op::Embed{synthetic_matrix("table", WeightFormat::f32, kFakeVocabulary, 16, 1)}});
  return model;
}

}  // namespace sluice::test
