#pragma once

#include <algorithm>

#include "backends/cuda/kernels/packing.h"

namespace sluice::cuda {

using Bf16 = uint16_t;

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

constexpr int kGemmWarps = 8;   // that multiply; others load
constexpr int kSumPadding = 4;  // of a row of the epilogue's buffer, against bank conflicts
constexpr int kMaxGemmStages = 16;
constexpr int kGemmBarrierBytes = kMaxGemmStages * 32;

// The (tokens, warp_strips) that are compiled.
constexpr bool gemm_exists(bool wgmma, int tokens, int warp_strips) {
  if (wgmma) return tokens >= 32 && warp_strips <= (tokens == 32 ? 1 : 2);
  return tokens <= 64 && warp_strips <= (tokens <= 16 ? 4 : tokens == 32 ? 2 : 1);
}

// Two blocks fit where the accumulators leave the registers, so that a launch loads while its predecessor runs.
constexpr int gemm_blocks_per_multiprocessor(bool wgmma, int tokens, int warp_strips) {
  return wgmma && tokens * warp_strips > 64 ? 1 : 2;
}

// The tokens that pass through the epilogue's buffer at once.
constexpr int gemm_chunk_tokens(bool wgmma, int tokens, int warp_strips) {
  const bool roomy = gemm_blocks_per_multiprocessor(wgmma, tokens, warp_strips) == 1;
  return std::min(tokens, roomy || warp_strips == 1 ? 32 : warp_strips == 2 ? 16 : 8);
}

// How a GEMM is cut up. A work item is some strips by one group of tokens by one split of K.
struct GemmTiling {
  bool wgmma = false;
  bool tensor_maps = false;
  bool buffers_sums = true;  // false if every item takes the direct epilogue
  int tokens = 8;            // of a group; below 8 they still take a whole n8 product
  int warp_strips = 1;       // strips that a warp multiplies
  int strip_warp_bits = 0;   // log2 of the warps side by side along the strips; the others split K

  int splits = 1;         // of K between blocks
  int split_outputs = 0;  // the first so many runs of strips and tokens are split, so that the rest make whole waves
  int stage_tiles = 1;    // along K
  int stages = 2;
  int stage_bytes = 0;
  int window = 2;  // stages of weights on their way at once; more would only make every other access queue
  int blocks = 1;

  SLUICE_PORTABLE int strip_warps() const { return 1 << strip_warp_bits; }
  SLUICE_PORTABLE int item_strips() const { return warp_strips << strip_warp_bits; }
  SLUICE_PORTABLE int stage_input_bytes() const { return stage_tiles * tokens * kTileCols * 2; }

  // The epilogue's buffer has a row for each token of a chunk and each warp along K.
  int shared_bytes() const {
    const int rows = gemm_chunk_tokens(wgmma, tokens, warp_strips) * kGemmWarps / strip_warps();
    return stages * stage_bytes + kGemmBarrierBytes +
           (buffers_sums ? rows * (item_strips() * kStripRows + kSumPadding) * 4 : 0);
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

// A small group of a small step holds its input rows as bytes, which saves its readers a trip to memory.
constexpr int kMostPackedRows = 64;
constexpr int kMostPackedInputs = 4;

// Rows [first, first + count) of the output, all of which use one expert.
struct alignas(16) TokenGroup {
  int expert, first, count;
  int inputs;  // where Gemm::gather lists their input rows; or, see packs_inputs, the rows themselves
};

constexpr uint32_t kNoSum = 0xFFFFFFFF;  // a NaN that arithmetic never produces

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
  bool packs_inputs = false;
  bool just_routed = false;  // the previous launch writes `groups`

  bool swiglu = false;
  const Bf16* residual = nullptr;
  Staging output_norm;  // only with a residual

  std::byte* split_sums = nullptr;  // all kNoSum between launches

  // Memory is kept busy across launches by handing it on: a GEMM starts loading when the previous one has asked for its
  // last weights. Any earlier, and its stages would be full, and memory idle, just when that one is finishing.
  const unsigned* turn = nullptr;
  unsigned* next_turn = nullptr;  // zeroed when the step begins
  int prefetch_cycles = 0;        // the pace of prefetch_while_stalled, which pays behind a short kernel; 0 is off
  // See keep_apart.
  int reserved_bytes = 0;
  int idle_cycles = 0;

  SLUICE_PORTABLE int splits_of(int item) const {
    return item < tiling.split_outputs * tiling.splits ? tiling.splits : 1;
  }
  SLUICE_PORTABLE bool maps_input() const { return tiling.tensor_maps && gather == nullptr; }
};

}  // namespace sluice::cuda
