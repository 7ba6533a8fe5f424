#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "base/portable.h"

namespace sluice {

constexpr int kMaxTopLogprobs = 20;
constexpr int kMaxLogitBiases = 1024;

// Applied to a row of logits in the order of the fields, as vLLM does. Log probabilities come from the raw logits.
struct SamplingParams {
  float repetition_penalty =
      1;                        // divides positive and multiplies negative logits of tokens in the prompt or the output
  float frequency_penalty = 0;  // subtracted once for each occurrence in the output
  float presence_penalty = 0;   // subtracted from tokens in the output
  float temperature = 1;        // 0 takes the largest logit, and the lowest token among equals
  float min_p = 0;              // drops tokens less likely than min_p times the likeliest
  int top_k = 0;                // drops tokens below the k-th largest logit; 0 is off
  float top_p = 1;              // drops a token if likelier ones hold top_p of what is left
  uint64_t seed = 0;

  SLUICE_PORTABLE bool penalises() const {
    return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
  }

  SLUICE_PORTABLE float penalise(float logit, bool in_prompt, int times_output) const {
    if (in_prompt || times_output > 0) logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    if (times_output > 0) logit -= frequency_penalty * static_cast<float>(times_output) + presence_penalty;
    return logit;
  }
};

// Added to a token's logit before the penalties, for samples at positions below `until`. Minus infinity bans the token.
struct LogitBias {
  Token token = 0;
  float bias = 0;
  int until = INT32_MAX;
};

// The variate in (0, 1) behind gumbel_noise.
SLUICE_PORTABLE float gumbel_uniform(uint64_t seed, int position, Token token) {
  const uint64_t bits = random_bits(random_bits(seed, position), token);
  return fminf((static_cast<float>(bits >> 16) + 0.5F) * 0x1p-48F, 1 - 0x1p-24F);
}

// The sample is the surviving token with the largest logit / temperature + gumbel_noise. `position` is the one that
// the sampled token will take, so a seed's tokens depend on neither batching nor preemption.
SLUICE_PORTABLE float gumbel_noise(uint64_t seed, int position, Token token) {
  // Winners have a tiny exponential variate. Drawing it as -log1p(-u) keeps float's precision where it matters.
  return -logf(-log1pf(-gumbel_uniform(seed, position, token)));
}

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

// A sampled token, or a prompt token that was scored. `logprob`, `rank` and `top` are filled only on request.
struct ScoredToken {
  Token token = 0;
  float logprob = 0;
  int rank = 0;                   // 1 + the number of tokens with a larger logit
  std::vector<TokenLogprob> top;  // likeliest first, lowest token first among equals
};

}  // namespace sluice
