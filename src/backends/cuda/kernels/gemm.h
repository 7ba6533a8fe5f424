#pragma once

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/divisor.h"
#include "backends/cuda/kernels/packing.h"
#include "backends/cuda/kernels/prefetch.h"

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

constexpr int kSumPadding = 4;  // of a row of an epilogue's buffer, against bank conflicts
constexpr int kMaxGemmStages = 16;
constexpr int kGemmBarrierBytes = kMaxGemmStages * 32;

// ---- The `mma` kernel: a few rows on Hopper, and any number elsewhere ----

constexpr int kGemmWarps = 8;  // that multiply; others load

// The (tokens, warp_strips) that are compiled. Two blocks fit, so that a launch loads while its predecessor runs.
constexpr bool mma_exists(int tokens, int warp_strips) {
  return tokens <= 64 && (tokens & (tokens - 1)) == 0 && warp_strips <= (tokens <= 16 ? 4 : tokens == 32 ? 2 : 1);
}

// The tokens that pass through the epilogue's buffer at once.
constexpr int mma_chunk_tokens(int tokens, int warp_strips) {
  return std::min(tokens, warp_strips == 1 ? 32 : warp_strips == 2 ? 16 : 8);
}

// ---- The `wgmma` kernel ----

struct WgmmaShape {
  int tokens, warp_strips, warpgroups;
  bool fp8 = false;  // it multiplies FP8 weights by FP8 inputs

  bool operator==(const WgmmaShape&) const = default;
};

// Those that are compiled.
inline constexpr auto kWgmmaShapes = std::to_array<WgmmaShape>({{32, 1, 2},
                                                                {32, 1, 4},
                                                                {48, 1, 4},
                                                                {64, 1, 2},
                                                                {64, 1, 4},
                                                                {96, 2, 2},
                                                                {128, 1, 2},
                                                                {128, 2, 2},
                                                                {144, 2, 2},
                                                                {176, 1, 2},
                                                                {208, 1, 2},
                                                                {256, 1, 2},
                                                                {64, 1, 4, true},
                                                                {128, 1, 2, true},
                                                                {144, 2, 2, true},
                                                                {176, 1, 2, true},
                                                                {208, 1, 2, true},
                                                                {256, 1, 2, true}});

constexpr int kMostWgmmaFeatures = 256, kMostWgmmaTokens = 256, kMostGatheredTokens = 144, kMostJoinedTokens = 128;
constexpr int kMostWgmmaSums = 256 * 144;  // of a block
constexpr int kBriefs = 2, kBriefsBytes = 4608;
constexpr int kWgmmaHeadBytes = kBriefsBytes + kGemmBarrierBytes;
constexpr int kBandGroups = 8;  // items that run together cover so many groups of tokens, which they share through L2

// A group of no more tokens than this is multiplied by narrower products. Few experts fill all their groups.
constexpr int narrow_tokens(int tokens) { return tokens == 144 ? 128 : tokens; }

// The tokens that pass through a warpgroup's buffer at once, as bf16 or as f32.
constexpr int wgmma_box_tokens(int tokens) { return tokens == 144 ? 72 : tokens <= 32 ? tokens : 64; }
constexpr int wgmma_outlet_tokens(int tokens) { return tokens < 64 ? 16 : 32; }

constexpr int wgmma_buffer_bytes(int tokens, int warp_strips) {
  const int features = 4 * warp_strips * kStripRows;
  return round_up(
      std::max(wgmma_box_tokens(tokens) * 2 * features, wgmma_outlet_tokens(tokens) * 4 * (features + kSumPadding)),
      1024);
}

// How a GEMM is cut up. A work item is some strips by one group of tokens by one split of K.
struct GemmTiling {
  bool wgmma = false;
  bool fp8 = false;     // the inputs are FP8, and a panel of them serves two tiles
  bool paired = false;  // blocks work in clusters of two, which share their inputs
  int joined = 1;       // blocks of a cluster that split one output's K, and join their sums in shared memory
  bool tensor_maps = false;
  int tokens = 8;           // of a group; below 8 they still take a whole n8 product
  int warp_strips = 1;      // strips that a warp multiplies
  int strip_warp_bits = 0;  // log2 of the warps side by side along the strips; with `mma` the others split K

  int splits = 1;         // of K between blocks; with `wgmma`, at most
  int split_outputs = 0;  // the first so many runs of strips and tokens are split, so that the rest make whole waves
  int stage_tiles = 1;    // along K
  int stages = 2;
  int stage_bytes = 0;
  int window = 2;  // stages of weights on their way at once; more would only make every other access queue
  int teams = 1;   // blocks, or clusters of them

  SLUICE_PORTABLE int strip_warps() const { return 1 << strip_warp_bits; }
  SLUICE_PORTABLE int item_strips() const { return warp_strips << strip_warp_bits; }
  SLUICE_PORTABLE int stage_input_bytes() const { return stage_tiles * tokens * kTileCols * (fp8 ? 1 : 2); }
  SLUICE_PORTABLE int team_size() const { return paired ? 2 : joined; }
  SLUICE_PORTABLE int team_bits() const { return team_size() / 2; }  // of 1, 2 or 4
  SLUICE_PORTABLE int blocks() const { return teams * team_size(); }
  SLUICE_PORTABLE int warpgroups() const { return strip_warps() / 4; }
  WgmmaShape wgmma_shape() const { return {tokens, warp_strips, warpgroups(), fp8}; }

  // The outputs of a last wave, unless that is nearly full.
  SLUICE_PORTABLE int split_outputs_of(int outputs) const {
    const int rest = splits > 1 ? outputs % teams : 0;
    return 16 * rest <= 15 * teams ? rest : 0;
  }

  // With `mma`, the epilogue's buffer has a row for each token of a chunk and each warp along K.
  int shared_bytes() const {
    const int ring = stages * stage_bytes;
    if (!wgmma) {
      const int rows = mma_chunk_tokens(tokens, warp_strips) * kGemmWarps / strip_warps();
      return ring + kGemmBarrierBytes + rows * (item_strips() * kStripRows + kSumPadding) * 4;
    }
    const int received = ceil_div(warpgroups(), joined) * (joined - 1) * tokens * 4 * warp_strips * kStripRows * 4;
    return kWgmmaHeadBytes + warpgroups() * wgmma_buffer_bytes(tokens, warp_strips) + ring + received;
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

// How the outputs of a `wgmma` GEMM are dealt to its teams; see wgmma/work.cuh.
struct Deal {
  int whole_outputs = 0, split_outputs = 0;
  int sharers = 0;  // the teams among which the split outputs' stages are cut
  Divisor by_sharers, by_split_stages;

  static SLUICE_PORTABLE Deal of(const GemmTiling& tiling, int outputs, int stages) {
    const int split = tiling.split_outputs_of(outputs);
    if (split == 0) return {outputs};
    const int sharers = std::min(tiling.teams, split * std::min(tiling.splits, stages));
    return {outputs - split, split, sharers, Divisor(sharers), Divisor(split * stages)};
  }
};

struct Gemm {
  GemmTiling tiling;
  GemmSegment segments[kMaxGemmSegments];
  int segment_count = 0;
  int items = 0;  // of all segments

  // Worked out by apply_tiling, since a block's first request for weights waits for them.
  Divisor runs;            // the items, or with GemmTiling::paired their pairs
  Divisor stages;          // along K
  Divisor splits, tokens;  // as the tiling has them
  Deal deal;               // for one group of tokens

  const Bf16* input = nullptr;  // or, with GemmTiling::fp8, what RoundInputs made of it
  const float* input_scales = nullptr;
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

  std::byte* split_sums = nullptr;  // of `mma`; all kNoSum between launches
  float* parts = nullptr;           // of `wgmma`
  unsigned* arrivals = nullptr;     // blocks that have stored their parts; zeroed when the step begins

  // Memory is kept busy across launches by handing it on: a GEMM starts loading when the previous one has asked for its
  // last weights. Any earlier, and its stages would be full, and memory idle, just when that one is finishing.
  const unsigned* turn = nullptr;
  unsigned* next_turn = nullptr;  // zeroed when the step begins
  int prefetch_cycles = 0;        // the pace of prefetch_while_stalled, which pays behind a short kernel; 0 is off
  // See keep_apart.
  int reserved_bytes = 0;
  int idle_cycles = 0;

  Prefetch own, next;

  // Then no address waits for the count.
  SLUICE_PORTABLE bool has_one_group() const { return groups == nullptr && rows <= tiling.tokens; }

  SLUICE_PORTABLE int splits_of(int item) const {
    return item < tiling.split_outputs * tiling.splits ? tiling.splits : 1;
  }
  SLUICE_PORTABLE int input_panels() const { return segments[0].weights.k_tiles / (tiling.fp8 ? 2 : 1); }

  // Whether whole boxes of a segment's output can be handed to the copy engine.
  SLUICE_PORTABLE bool maps_output(const GemmSegment& segment) const {
    return tiling.wgmma && !residual && !segment.wide && (segment.item_strips & (4 * tiling.warp_strips - 1)) == 0 &&
           (reinterpret_cast<uintptr_t>(segment.output) / 2 | segment.width | segment.stride) % 8 == 0;
  }

  SLUICE_PORTABLE int output_box_columns() const { return swiglu && tiling.warp_strips == 1 ? 32 : 64; }
  SLUICE_PORTABLE bool maps_input() const { return tiling.tensor_maps && gather == nullptr; }
};

// Rounds rows to FP8, each with a scale of its own, and puts their columns in the order of Fp8Codec::raw.
struct RoundInputs {
  const Bf16* input = nullptr;
  int rows = 0;
  int width = 0;
  std::byte* output = nullptr;
  float* scales = nullptr;
};

constexpr int kMostRoundedColumns = 32768;

// Rounds NVFP4 weights to FP8.
struct RoundWeights {
  PackedMatrix source, target;
};

}  // namespace sluice::cuda
