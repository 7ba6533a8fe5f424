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

constexpr int query_tile_rows(bool wgmma) { return wgmma ? 128 : 64; }

struct AttentionLayer {
  StepView step;
  AttentionShape shape;
  const Bf16* qkv = nullptr;
  Bf16* output = nullptr;

  const float* q_norm = nullptr;
  const float* k_norm = nullptr;
  float q_eps = 0, k_eps = 0;
  const float* frequencies = nullptr;
  int frequency_count = 0;
  float score_scale = 0;
  int first_key = 0, window = 0;
  bool causal = true;

  std::byte* cache = nullptr;  // [page][kv head][K, V][kPageTokens][head_dim]
  bool fp8_cache = false;
  float key_scale = 1, value_scale = 1;
  const int* page_tables = nullptr;
  int pages_per_slot = 0;
};

// Softmax-weighted sums over key ranges, not yet normalised.
struct AttentionPartials {
  float* sums = nullptr;        // [partial][head][head_dim]
  float* statistics = nullptr;  // [partial][head][largest score in base 2, sum of weights]
};

// Norms, rotation, the cache write and attention over key ranges.
struct AttentionDecode : AttentionLayer {
  int parallel_ranges = 0;
  int longest_run = 0;  // rows of one sequence
  int pages = 0;
  bool tensor_map = false;
  int shared_bytes = 0;  // that a block may use
  AttentionPartials partials;
};

// Joins the ranges and applies the gate.
struct AttentionMerge : AttentionLayer {
  int rows = 0;
  int usual_ranges = 0;  // of a row
  AttentionPartials partials;
};

// Norms, rotation and the cache write for prefill rows.
struct AttentionPrepare : AttentionLayer {
  Bf16* queries = nullptr;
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

void launch(const AttentionDecode& arguments, const Queue& queue);
void launch(const AttentionMerge& arguments, const Queue& queue);
void launch(const AttentionPrepare& arguments, const Queue& queue);
void launch(const AttentionPrefill& arguments, const Queue& queue);
void launch(const AttentionStore& arguments, const Queue& queue);

}  // namespace sluice::cuda
