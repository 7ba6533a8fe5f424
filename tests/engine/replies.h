#pragma once

#include <gmock/gmock.h>

#include <random>
#include <tuple>

#include "fake_model.h"

namespace sluice::test {

// Adds an update to a reply, holding it to the order that Update promises.
inline void extend(Update& reply, const Update& update) {
  EXPECT_FALSE(reply.finish) << "an update came after the last";
  EXPECT_TRUE(update.prompt_scores.empty() || (reply.tokens.empty() && reply.prompt_scores.empty()));
  if (!update.prompt_scores.empty()) reply.prompt_scores = update.prompt_scores;
  reply.tokens.insert(reply.tokens.end(), update.tokens.begin(), update.tokens.end());
  reply.finish = update.finish;
  reply.error = update.error;
  reply.vectors = update.vectors;
  reply.cached_tokens = update.cached_tokens;
  reply.queue_seconds = update.queue_seconds;
  reply.prefill_seconds = update.prefill_seconds;
}

inline std::vector<std::tuple<Token, int, float, size_t>> comparable(const std::vector<ScoredToken>& tokens) {
  std::vector<std::tuple<Token, int, float, size_t>> fields;
  fields.reserve(tokens.size());
  for (const ScoredToken& token : tokens) fields.emplace_back(token.token, token.rank, token.logprob, token.top.size());
  return fields;
}

// A cancelled reply is a prefix of the whole.
inline void expect_same(const Update& reply, Update whole) {
  if (reply.finish == FinishReason::cancelled) {
    whole.tokens.resize(std::min(whole.tokens.size(), reply.tokens.size()));
    if (reply.tokens.empty()) whole.prompt_scores.clear();
    whole.finish = FinishReason::cancelled;
    whole.vectors.clear();
  }
  EXPECT_EQ(reply.finish, whole.finish);
  EXPECT_EQ(comparable(reply.tokens), comparable(whole.tokens));
  EXPECT_EQ(comparable(reply.prompt_scores), comparable(whole.prompt_scores));
  EXPECT_THAT(reply.vectors, ::testing::Pointwise(::testing::FloatNear(0.01F), whole.vectors));
}

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int between(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }
  bool one_in(int odds) { return between(1, odds) == 1; }

  std::vector<Token> tokens(int count, int vocab_size) {
    std::vector<Token> drawn(count);
    for (Token& token : drawn) token = between(0, vocab_size - 1);
    return drawn;
  }

  // With a pixel for each token.
  std::shared_ptr<const image::Picture> picture(int columns, int rows) {
    image::Bitmap bitmap{columns, rows};
    for (uint8_t& byte : bitmap.bytes) byte = between(0, 255);
    return std::make_shared<const image::Picture>(bitmap, image::Bounds{1, 1, 1 << 20});
  }

  // Any valid request, with each feature now and then.
  Request request(int vocab_size, int context) {
    Request request{.prompt = tokens(between(1, one_in(3) ? context - 1 : std::min(context - 1, 70)), vocab_size)};
    request.sampling.seed = random_();
    if (one_in(2)) request.sampling.frequency_penalty = 0.7F;
    if (one_in(3)) request.sampling.repetition_penalty = 1.3F;
    if (one_in(3)) request.stop_tokens = tokens(3, vocab_size);
    request.max_tokens = one_in(8) ? between(0, 2) : between(1, context);
    if (one_in(3)) request.min_tokens = between(0, request.max_tokens);
    if (one_in(2)) request.top_logprobs = between(0, 2);
    if (one_in(3)) request.prompt_top_logprobs = between(0, 2);
    if (one_in(3)) request.priority = between(-1, 1);
    if (one_in(2)) request.sampling.min_p = 0.9F;
    if (one_in(12)) request.stop_tokens = tokens(kMaxStops + 4, vocab_size);
    if (one_in(3)) {
      const auto constraint = std::make_shared<FakeConstraint>();
      if (one_in(4)) constraint->allows_nothing_at = between(0, 30);
      request.constraint = constraint;
    }
    return request;
  }

 private:
  std::mt19937 random_;
};

}  // namespace sluice::test
