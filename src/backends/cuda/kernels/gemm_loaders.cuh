#pragma once

#include "backends/cuda/kernels/gemm_work.cuh"
#include "backends/cuda/kernels/prefetch.cuh"
#include "backends/cuda/kernels/tensor_core.cuh"
#include "backends/cuda/kernels/tensor_maps.cuh"

// The warps that fill a GEMM's stages. A stage holds a panel of inputs for each of its tiles, then [strip][tile]
// weights.
namespace sluice::cuda {

enum StagePart { kWeights, kInputs };

// The stages are full and the inputs not there yet. Until they are, memory is kept busy filling L2, at its own pace.
__device__ __forceinline__ void prefetch_while_stalled(const Gemm& gemm, const CUtensorMap& map, const GemmItem& item,
                                                       int tile, const Ring& ring) {
  for (long long due = clock64(); tile < item.end_tile && !ring.is_free(); __nanosleep(50)) {
    if (uniform(clock64() < due)) continue;
    if (is_elected()) prefetch_box(map, {tile, item.first_strip, item.group.expert});
    tile += gemm.tiling.stage_tiles;
    due += gemm.prefetch_cycles;
  }
}

// A launch's arguments miss the constant cache, line after line as the code comes to them. This takes the misses at
// once.
template <typename Arguments>
__device__ __forceinline__ void touch_arguments(const Arguments& arguments, uint32_t spare) {
  constexpr int kLineWords = 16, kWords = sizeof(Arguments) / 4;
  static_assert(kWords <= 12 * kLineWords);
  const int word = reinterpret_cast<const int*>(&arguments)[min(warp_index() * kLineWords, kWords - 1)];
  if (word == INT32_MIN) *at_shared<volatile int>(spare) = word;  // so that the load is kept
}

__device__ __forceinline__ void prefetch_maps(const Gemm& gemm, const GemmMaps& maps) {
  const int warp = warp_index();
  if (gemm.tiling.tensor_maps && warp < gemm.segment_count && is_elected()) prefetch_map(maps.weights[warp]);
  if (gemm.maps_input() && warp == kGemmWarps && is_elected()) prefetch_map(maps.input);
}

// One warp that streams the weights of item after item. It needs nothing from the previous launch. Only the `mma`
// kernel kOverlaps that one, or runs where there are no tensor maps.
template <bool kOverlaps>
class WeightLoader {
 public:
  __device__ __forceinline__ WeightLoader(const Gemm& gemm, const GemmMaps& maps, const Ring& ring)
      : gemm_(gemm), tiling_(gemm.tiling), maps_(maps), ring_(ring), oldest_(ring) {}

  __device__ __forceinline__ void load(const GemmItem& item) {
    const GemmSegment& segment = gemm_.segments[item.segment];
    const bool first = in_flight_ == 0, once = gemm_.groups ? tiling_.tokens <= 64 : gemm_.rows <= tiling_.tokens;
    if (kOverlaps && first) await_turn(gemm_.turn);
    const int bytes = tile_bytes(segment.weights.packing), strip_bytes = tiling_.stage_tiles * bytes;
    const int box_bytes = uniform(segment.item_strips * strip_bytes);
    for (int tile = item.first_tile; tile < item.end_tile; tile += tiling_.stage_tiles, ring_.advance()) {
      const uint32_t target = ring_.data() + tiling_.stage_input_bytes();
      if (in_flight_ == tiling_.window) {
        oldest_.await_full(kWeights);
        oldest_.advance();
      } else {
        ++in_flight_;
      }
      if (kOverlaps && gemm_.prefetch_cycles > 0 && first &&
          tile == item.first_tile + tiling_.stages * tiling_.stage_tiles) {
        prefetch_while_stalled(gemm_, maps_.weights[item.segment], item, tile, ring_);
      }
      ring_.await_free();

      if (!kOverlaps || tiling_.tensor_maps) {
        if (is_elected()) {
          copy_box(target, maps_.weights[item.segment], {tile, item.first_strip, item.group.expert}, box_bytes,
                   ring_.full(kWeights), once);
        }
        continue;
      }
      const PackedMatrix weights = segment.weights[item.group.expert];
      for (int strip = 0; strip < item.strips; ++strip) {
        const std::byte* source = weights.tiles + (item.first_strip + strip) * weights.strip_bytes() + tile * bytes;
        for (int at = 16 * lane_index(); at < min(tiling_.stage_tiles, item.end_tile - tile) * bytes; at += 16 * 32) {
          copy_async(target + strip * strip_bytes + at, source + at);
        }
      }
      ring_.full(kWeights).arrive_after_copies();
    }
  }

  __device__ __forceinline__ void finish() const {
    if (blockIdx.x == 0) pass_turn(gemm_.next_turn);
    await_all_copies();
  }

 private:
  const Gemm& gemm_;
  const GemmTiling& tiling_;
  const GemmMaps& maps_;
  Ring ring_, oldest_;
  int in_flight_ = 0;
};

// Copies one item's input rows by cp.async, which can gather. Eight lanes copy one token's row of a panel.
template <int kTokens, int kWarps>
class RowCopier {
 public:
  __device__ __forceinline__ RowCopier(const Gemm& gemm, const TokenGroup& group, int first_panel, int warp)
      : gemm_(gemm), first_(4 * warp + lane_index() / 8), left_(group.count - first_) {
    // The lanes look the rows up together, since each lookup would wait for the one before.
    int listed[ceil_div(kTokens, 32)];
#pragma unroll
    for (int i = 0; 32 * i < kTokens; ++i)
      listed[i] = input_row(gemm, group, max(min(32 * i + lane_index(), group.count - 1), 0));
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const unsigned row = __shfl_sync(kAllLanes, listed[i * kStep / 32], first_ + i * kStep);
      sources_[i] =
          reinterpret_cast<const uint4*>(gemm.input) + ((row * gemm.input_panels() + first_panel) * 8 + piece());
    }
  }

  // Beside `wgmma`'s warps this loop's instructions limit the GEMM, so kTogether panels share each address.
  template <int kTogether = 1>
  __device__ __forceinline__ void copy_next(uint32_t stage, int panels) {
    const int panel_bytes = (kTokens == 8 ? gemm_.tiling.tokens : kTokens) * kPanelRowBytes;
#pragma unroll 1
    for (; panels > 0; panels -= kTogether, stage += kTogether * panel_bytes) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int token = first_ + i * kStep % 8;  // the swizzle repeats every 8
        const uint32_t target = kTokens == 8 ? swizzled(stage + token * kPanelRowBytes + 16 * piece())
                                             : stage + panel_offset(token, piece()) + i * kStep / 8 * 1024;
#pragma unroll
        for (int panel = 0; panel < kTogether; ++panel)
          copy_async_if(i * kStep < left_, target + panel * panel_bytes, sources_[i] + 8 * panel);
        sources_[i] += 8 * kTogether;
      }
    }
  }

 private:
  static constexpr int kStep = 4 * kWarps, kRounds = kTokens / kStep;

  static __device__ __forceinline__ int piece() { return lane_index() % 8; }

  const Gemm& gemm_;
  int first_, left_;  // this lane's first token, and the group's from there on
  const uint4* sources_[kRounds];
};

}  // namespace sluice::cuda
