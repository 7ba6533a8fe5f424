#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "base/error.h"
#include "engine/request.h"
#include "models/model.h"

// A model made of hashes. Its tokens depend on every cached position, on the slot's state, on the seed and on what the
// penalties count, so any slip in the engine's bookkeeping changes them. It takes `min_p` for the chance that a token
// repeats the fifth before it, which gives n-gram drafts something to find.
namespace sluice::test {

constexpr int kFakeVocabulary = 97;
using Mask = std::array<uint32_t, mask_words(kFakeVocabulary)>;

constexpr int kFakeWidth = 2;  // of features and of vectors

struct FakeKind {
  bool recurrent = false;
  int window = 0;
  bool pools = false;
  bool causal = true;
};

// All that a row brings, as one number, whose remainder is its token.
inline Token blend(Token token, float feature, const Step::Shift& shift, int type) {
  const int mix = static_cast<int>(feature) + 7 * shift[0] + 101 * shift[1] + 1009 * shift[2] + 3 * type;
  return token + kFakeVocabulary * std::abs(mix);
}

// That of a picture whose tokens are single pixels.
inline float fake_feature(const image::Picture& picture, int token) {
  return 1 + static_cast<float>(picture.bitmap().bytes[size_t{image::kChannels} * token]);
}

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
    recent[length++ % recent.size()] = token % kFakeVocabulary;
  }

  float pooled() const { return static_cast<float>(hash % 1000); }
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

// The prompt's rows, and the shift of what follows, by the rule in models/tower.h.
inline std::pair<std::vector<Token>, Step::Shift> fake_rows(const Request& request) {
  std::vector<Token> rows;
  int next = 0;  // rotary position
  const auto add = [&](float feature, int y, int x) {
    const int row = static_cast<int>(rows.size());
    const int type = request.types.empty() ? 0 : request.types[row];
    rows.push_back(blend(request.prompt[row], feature, {next - row, next + y - row, next + x - row}, type));
  };
  const auto add_text = [&](int64_t end) {
    for (; std::ssize(rows) < end; ++next) add(0, 0, 0);
  };
  for (const auto& [position, picture] : request.images) {
    add_text(position);
    for (int i = 0; i < picture->tokens(); ++i)
      add(fake_feature(*picture, i), i / picture->columns(), i % picture->columns());
    next += std::max(picture->rows(), picture->columns());
  }
  add_text(std::ssize(request.prompt));
  const int shift = next - static_cast<int>(rows.size());
  return {rows, {shift, shift, shift}};
}

inline std::vector<float> fake_vectors(const std::vector<Token>& rows, Pooled pooled) {
  FakeContext context;
  std::vector<float> each;
  for (const Token row : rows) {
    context.push(row);
    each.insert(each.end(), kFakeWidth, context.pooled());
  }
  if (pooled == Pooled::each) return each;
  const float mean = std::accumulate(each.begin(), each.end(), 0.0F) / static_cast<float>(each.size());
  return std::vector(kFakeWidth, pooled == Pooled::mean ? mean : pooled == Pooled::first ? each.front() : each.back());
}

// What the fake model answers to a normalised request, with no engine involved.
inline Update fake_reply(const Request& request) {
  const auto [rows, shift] = fake_rows(request);
  if (request.pooled) return {.finish = FinishReason::stop, .vectors = fake_vectors(rows, *request.pooled)};
  Update reply{.finish = FinishReason::length};
  FakeContext context;
  for (const Token token : request.prompt) {
    if (context.length > 0 && request.prompt_top_logprobs != kNoLogprobs) {
      reply.prompt_scores.push_back(
          fake_readout(context, {}, {.token = token, .top_logprobs = request.prompt_top_logprobs}));
    }
    context.push(rows[context.length]);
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
    context.push(blend(token, 0, shift, 0));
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
