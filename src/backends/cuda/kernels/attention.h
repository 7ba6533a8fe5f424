#pragma once

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"

// Grouped-query attention over the paged cache.
namespace sluice::cuda {

struct Queue;

// See op::Attention::Shape.
struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool gated = false;
};

constexpr int kDecodeHeads = 8;  // query heads that share one pass over the keys

SLUICE_PORTABLE constexpr int head_groups(const AttentionShape& shape) {
  return ceil_div(shape.heads / shape.kv_heads, kDecodeHeads);
}

// Heads are padded with zeros, in the cache too. The widest have kernels of their own.
constexpr int kWideDim = 512;
constexpr int kLatentKeyDim = kWideDim + 64;  // a latent and the shared key

constexpr int padded_dim(int head_dim) {
  return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : head_dim <= 256 ? 256 : kWideDim;
}

// That share one pass over the keys.
constexpr int wide_queries(bool wgmma) { return wgmma ? 64 : 32; }

constexpr int wide_blocks(const AttentionShape& shape, int rows, int queries) {
  return shape.kv_heads * ceil_div(rows * (shape.heads / shape.kv_heads), queries);
}

constexpr int query_tile_rows(bool wgmma) { return wgmma ? 128 : 64; }

// See op::Attention.
struct AttentionLayer {
  StepView step;
  AttentionShape shape;
  const Bf16* qkv = nullptr;
  Bf16* output = nullptr;

  const float* q_norm = nullptr;
  const float* k_norm = nullptr;
  const float* v_norm = nullptr;
  float q_eps = 0, k_eps = 0, v_eps = 0;
  const float* frequencies = nullptr;
  int frequency_count = 0;
  const uint8_t* axes = nullptr;
  float rotary_gain = 1;
  bool interleaved = false;
  float growth_slope = 0;
  int growth_period = 0;  // 0 without growth
  float score_scale = 0;
  float soft_cap = 0;
  const float* sinks = nullptr;
  int first_key = 0, window = 0;
  bool causal = true;
  bool stores = true;

  std::byte* cache = nullptr;  // [page][kv head][K, V][kPageTokens][padded_dim]
  int pages = 0;
  bool fp8_cache = false;
  float key_scale = 1, value_scale = 1;
  const int* page_tables = nullptr;
  int pages_per_slot = 0;

  // Whether it needs none of the options that the fastest kernels leave out.
  bool plain() const {
    return shape.head_dim == padded_dim(shape.head_dim) && !v_norm && !interleaved && growth_period == 0 &&
           soft_cap == 0 && stores;
  }
};

// Softmax-weighted sums over key ranges, not yet normalised.
struct AttentionPartials {
  float* sums = nullptr;        // [partial][head][padded_dim]
  float* statistics = nullptr;  // [partial][head][largest score in base 2, sum of weights]
};

// Norms, rotation, the cache write and attention over key ranges.
struct AttentionDecode : AttentionLayer {
  int parallel_ranges = 0;
  int longest_run = 0;  // rows of one sequence
  bool tensor_map = false;
  int shared_bytes = 0;  // that a block may use
  AttentionPartials partials;
  unsigned* followers_done = nullptr;  // [share][head], left at zero. With it, no AttentionMerge need follow.
  const unsigned* turn = nullptr;      // as in Gemm
  unsigned* next_turn = nullptr;
};

// Joins the ranges and applies the gate.
struct AttentionMerge : AttentionLayer {
  int rows = 0;
  int usual_ranges = 0;  // of a row
  AttentionPartials partials;
};

// Norms, rotation and the cache write for prefill rows, or for all `rows` if that is not 0.
struct AttentionPrepare : AttentionLayer {
  Bf16* queries = nullptr;  // [row][head][padded_dim]
  int rows = 0;
};

// The norm, the rotation and the cache write of op::Store.
struct AttentionStore : AttentionLayer {
  int rows = 0;
  const Bf16* kv = nullptr;
};

struct AttentionPrefill : AttentionLayer {
  const Bf16* queries = nullptr;
  bool wgmma = false;
  int shared_bytes = 0;  // that a block may use
};

// Attends to a cache that already holds the step's rows. It makes partial results for the sequences that decode, or
// the output for the others.
struct AttentionWide : AttentionLayer {
  const Bf16* queries = nullptr;
  bool latent = false;   // the cache is [page][kPageTokens][kLatentKeyDim], and a key begins with its value
  int shared_bytes = 0;  // that a block may use
  int span_rows = 0;     // of a key range or a query tile, at most
  bool wgmma = false;
  bool decodes = false;
  int parallel_ranges = 0;
  AttentionPartials partials;
};

void launch(const AttentionWide& arguments, const Queue& queue);
void launch(const AttentionDecode& arguments, const Queue& queue);
void launch(const AttentionMerge& arguments, const Queue& queue);
void launch(const AttentionPrepare& arguments, const Queue& queue);
void launch(const AttentionPrefill& arguments, const Queue& queue);
void launch(const AttentionStore& arguments, const Queue& queue);

}  // namespace sluice::cuda
