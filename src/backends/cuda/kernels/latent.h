#pragma once

#include "backends/cuda/kernels/attention.h"

// Latent attention in its absorbed form: what comes before and after AttentionWide.
namespace sluice::cuda {

// See op::LatentAttention::Shape.
struct LatentShape {
  int key_dim = 0;
  int shared_dim = 0;
  int value_dim = 0;
  int latent_dim = 0;
};

// As an AttentionLayer it has one KV head of kWideDim. `qkv` holds the queries, and `k_norm` is the latent's.
struct Latent : AttentionLayer {
  enum class Pass : uint8_t {
    prepare,  // the cache write, and the part of `absorbed` that turns
    absorb,   // the rest of `absorbed`
    expand,   // from `attended` to the output
  };

  Pass pass = Pass::prepare;
  int rows = 0;
  LatentShape dims;
  const Bf16* latents = nullptr;
  PackedMatrix weights;            // op::LatentAttention::expand, as bf16
  Bf16* absorbed = nullptr;        // [row][head][kLatentKeyDim]
  const Bf16* attended = nullptr;  // [row][head][kWideDim]
};

void launch(const Latent& arguments, const Queue& queue);

}  // namespace sluice::cuda
