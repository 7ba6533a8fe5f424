#pragma once

#include "backends/cuda/kernels/packing.h"
#include "backends/cuda/kernels/step_view.h"

namespace sluice::cuda {

// RMSNorm has no kernel. Whoever writes a value also stages it: it stores value * scale and adds up each row's squares.
// The GEMM that reads the staged value multiplies its results by 1 / rms.
struct Staging {
  Bf16* scaled = nullptr;
  const float* scale = nullptr;
  double* squares = nullptr;  // zeroed when the step begins
  int squares_stride = 1;
  float inverse_width = 0;
  float eps = 1;  // so that without a norm the factor comes out as 1
};

constexpr int kGemmWarps = 8;  // that multiply; others load
constexpr int kMaxGemmStages = 16;
constexpr int kGemmBarrierBytes = 2 * kMaxGemmStages * 8;

// How a GEMM is cut up. A work item is some strips by one group of tokens by one split of K.
struct GemmTiling {
  bool wgmma = false;
  bool tensor_maps = false;
  int tokens = 8;       // of a group; below 8 they still take a whole n8 product
  int warp_strips = 1;  // strips that a warp multiplies
  int strip_warps = 1;  // warps side by side along the strips; the others split K
  int splits = 1;       // of K between blocks
  int stage_tiles = 1;  // along K
  int stages = 2;
  int stage_bytes = 0;
  int blocks = 1;

  SLUICE_PORTABLE int item_strips() const { return warp_strips * strip_warps; }
  SLUICE_PORTABLE int stage_input_bytes() const { return stage_tiles * tokens * kTileCols * 2; }

  // What one warp hands to another, or to another block, when K is split.
  SLUICE_PORTABLE int warp_sum_bytes() const { return warp_strips * kStripRows * (tokens < 2 ? 2 : tokens) * 4; }

  SLUICE_PORTABLE int shared_bytes() const {
    return stages * stage_bytes + (kGemmWarps - strip_warps) * warp_sum_bytes() + kGemmBarrierBytes;
  }
};

// Rows of one format that go to one output.
struct GemmSegment {
  PackedMatrix weights;
  int item_strips = 0;  // fewer than the tiling's where the format is wider than its neighbours'
  int items = 0;
  std::byte* output = nullptr;
  int width = 0;
  int stride = 0;
  bool wide = false;  // f32 instead of bf16
};

// Rows [first, first + count) of the output, all of which use one expert.
struct alignas(16) TokenGroup {
  int expert, first, count;
  int first_gather;  // where Gemm::gather lists their input rows
};

// Weights that a later launch will want: `count` pieces of `bytes`, `stride` apart.
struct Prefetch {
  const std::byte* start = nullptr;
  int64_t stride = 0;
  int count = 0;
  int bytes = 0;
};

constexpr int kMaxGemmSegments = 6;

struct Gemm {
  GemmTiling tiling;
  GemmSegment segments[kMaxGemmSegments];
  int segment_count = 0;
  int items = 0;  // of all segments

  const Bf16* input = nullptr;
  Staging input_norm;           // if `input` is staged
  int rows = 0;                 // at most; no fewer than the groups
  const int* gather = nullptr;  // input rows, if not the output's
  const int* count = nullptr;   // of rows, or of `groups`
  const TokenGroup* groups = nullptr;
  bool just_routed = false;  // the previous launch writes `groups`

  bool swiglu = false;
  const Bf16* residual = nullptr;
  Staging output_norm;  // only with a residual

  std::byte* split_sums = nullptr;
  unsigned* split_arrivals = nullptr;  // zero between launches
  Prefetch prefetch;

  // See keep_apart.
  int reserved_bytes = 0;
  int idle_cycles = 0;

  SLUICE_PORTABLE bool maps_input() const { return tiling.tensor_maps && tiling.tokens > 8 && gather == nullptr; }
};

// The (tokens, warp_strips) that are compiled.
constexpr bool gemm_exists(bool wgmma, int tokens, int warp_strips) {
  if (wgmma) return tokens >= 32 && warp_strips <= 2;
  return tokens <= 64 && warp_strips <= (tokens <= 16 ? 4 : tokens == 32 ? 3 : 1);
}

// Two blocks fit where the accumulators leave the registers, so that a launch loads while its predecessor runs.
constexpr int gemm_blocks_per_multiprocessor(bool wgmma, int tokens, int warp_strips) {
  return wgmma && tokens * warp_strips > 64 ? 1 : 2;
}

}  // namespace sluice::cuda
