#pragma once

#include <span>

#include "backends/cpu/kernels.h"
#include "runtime/sampling.h"

namespace sluice::cpu {

// Samples from and scores one row of logits in time linear in the vocabulary.
struct Sampler {
  struct Candidate {
    float logit = 0;
    Token token = 0;
  };

  const Kernels& kernels;
  int vocab = 0;
  int padded = 0;  // the length of every array; logits past the vocabulary are minus infinity
  float* weights = nullptr;
  Candidate* candidates = nullptr;

  Token sample(const float* logits, const SamplingParams& params, int position) const;

  // Fills in `scored`, whose token is set and whose `top` has its final size.
  void score(const float* logits, ScoredToken& scored) const;

 private:
  float largest_of_run(const float* logits, Token first) const;
  std::span<Candidate> likeliest(const float* logits, int count) const;
  std::span<Candidate> collect(const float* logits, float least_logit, float least_weight) const;
  float nucleus_floor(std::span<Candidate> among, double mass) const;
};

}  // namespace sluice::cpu
