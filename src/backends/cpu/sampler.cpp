#include "backends/cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

namespace sluice::cpu {
namespace {

using Candidate = Sampler::Candidate;

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr float kLeastWeight = std::numeric_limits<float>::min();

// Logits are searched in runs of this many, most of which their largest rules out.
constexpr int kRun = 256;

constexpr auto kLikelier = [](const Candidate& a, const Candidate& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
};

}  // namespace

float Sampler::largest_of_run(const float* logits, Token first) const {
  return kernels.largest(logits + first, std::min(kRun, padded - first));
}

// The `count` likeliest tokens, of which the least likely is last. Fewer only if some logits are NaN.
std::span<Candidate> Sampler::likeliest(const float* logits, int count) const {
  int size = 0;
  float least = kMinusInfinity;
  const auto keep_best = [&] {
    const int kept = std::min(count, size);
    std::nth_element(candidates, candidates + kept - 1, candidates + size, kLikelier);
    size = kept;
    least = candidates[size - 1].logit;
  };
  for (Token first = 0; first < vocab; first += kRun) {
    if (size >= count && !(largest_of_run(logits, first) > least)) continue;
    for (Token token = first; token < std::min(first + kRun, vocab); ++token) {
      if (size < count ? std::isnan(logits[token]) : !(logits[token] > least)) continue;
      candidates[size++] = {logits[token], token};
      if (size == 2 * count) keep_best();
    }
  }
  if (size > 0) keep_best();
  return {candidates, static_cast<size_t>(size)};
}

std::span<Candidate> Sampler::collect(const float* logits, float least_logit, float least_weight) const {
  size_t size = 0;
  for (Token first = 0; first < vocab; first += kRun) {
    if (least_logit > kMinusInfinity && largest_of_run(logits, first) < least_logit) continue;
    for (Token token = first; token < std::min(first + kRun, vocab); ++token) {
      candidates[size] = {logits[token], token};
      size += static_cast<size_t>(logits[token] >= least_logit) & static_cast<size_t>(weights[token] >= least_weight);
    }
  }
  return {candidates, size};
}

// The logit of the token with which the likeliest come to hold `mass`, found by halving as in quickselect.
float Sampler::nucleus_floor(std::span<Candidate> among, double mass) const {
  while (among.size() > 1) {
    const std::span<Candidate> upper = among.first(among.size() / 2);
    std::nth_element(among.begin(), upper.end(), among.end(), kLikelier);
    double held = 0;
    for (const Candidate& candidate : upper) held += weights[candidate.token];
    if (held >= mass) {
      among = upper;
    } else {
      among = among.subspan(upper.size());
      mass -= held;
    }
  }
  return among.front().logit;
}

Token Sampler::sample(const float* logits, const SamplingParams& params, int position) const {
  float largest = kMinusInfinity;
  int best_run = 0;
  for (int first = 0; first < padded; first += kRun) {
    const float top = largest_of_run(logits, first);
    if (top > largest) std::tie(largest, best_run) = std::pair(top, first);
  }
  const auto first_largest = [&] {
    return static_cast<Token>((std::find(logits + best_run, logits + vocab, largest) - logits) % vocab);
  };
  const float coldness = 1 / params.temperature;
  if (std::isinf(coldness) || std::isinf(largest)) return first_largest();

  const double everything = kernels.exponentiate(logits, largest, coldness, padded, weights);
  const bool top_k = params.top_k > 0 && params.top_k < vocab;
  float floor = top_k ? likeliest(logits, params.top_k).back().logit : kMinusInfinity;
  float least_weight = std::max(params.min_p, kLeastWeight);
  // Tokens this light cannot together hold what top_p leaves out, so none of them is in the nucleus.
  const bool top_p_alone = params.top_p < 1 && !top_k && params.min_p == 0;
  if (top_p_alone) least_weight = static_cast<float>((1 - params.top_p) * everything / vocab / 2);
  const std::span<Candidate> alive = collect(logits, floor, least_weight);
  if (alive.empty()) return first_largest();

  if (params.top_p < 1) {
    double total = 0;
    for (const Candidate& candidate : alive) total += weights[candidate.token];
    floor = nucleus_floor(alive, params.top_p * (top_p_alone ? everything : total));
  }

  Token best = 0;
  float best_key = kMinusInfinity;
  float reach = std::numeric_limits<float>::infinity();
  for (const Candidate& candidate : alive) {
    // A key is log(weight / E) with E >= u, so only u < weight * exp(-best_key) can win. That spares nearly all
    // logarithms.
    if (candidate.logit < floor ||
        gumbel_uniform(params.seed, position, candidate.token) > weights[candidate.token] * reach)
      continue;
    const float key = (candidate.logit - largest) * coldness + gumbel_noise(params.seed, position, candidate.token);
    if (key <= best_key) continue;
    best = candidate.token;
    best_key = key;
    reach = 1.001F * std::exp(-key);
  }
  return best;
}

void Sampler::score(const float* logits, ScoredToken& scored) const {
  const float largest = kernels.largest(logits, padded);
  const auto log_total = static_cast<float>(std::log(kernels.exponentiate(logits, largest, 1, padded, weights)));
  const float own = logits[scored.token];
  scored.logprob = own - largest - log_total;
  scored.rank = 1;
  for (Token first = 0; first < vocab; first += kRun) {
    if (largest_of_run(logits, first) <= own) continue;
    for (Token token = first; token < std::min(first + kRun, vocab); ++token)
      scored.rank += logits[token] > own ? 1 : 0;
  }
  if (scored.top.empty()) return;
  const std::span<Candidate> top = likeliest(logits, static_cast<int>(scored.top.size()));
  std::sort(top.begin(), top.end(), kLikelier);
  scored.top.resize(top.size());
  for (size_t i = 0; i < top.size(); ++i) scored.top[i] = {top[i].token, top[i].logit - largest - log_total};
}

}  // namespace sluice::cpu
