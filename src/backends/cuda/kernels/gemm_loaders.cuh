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
    while (kOverlaps && first && gemm_.turn && *static_cast<const volatile unsigned*>(gemm_.turn) == 0)
      __nanosleep(100);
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
    if (blockIdx.x == 0 && gemm_.next_turn) *static_cast<volatile unsigned*>(gemm_.next_turn) = 1;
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
  __device__ __forceinline__ RowCopier(const Gemm& gemm, const TokenGroup& group, int warp)
      : gemm_(gemm), first_(4 * warp + lane_index() / 8), count_(group.count) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      rows_[i] = input_row(gemm, group, max(min(token(i), count_ - 1), 0)) * gemm.input_panels() * 8;
    }
  }

  __device__ __forceinline__ void copy(uint32_t stage, int first_tile, int tiles) const {
    const int piece = lane_index() % 8, panel_bytes = gemm_.tiling.tokens * kPanelRowBytes;
    const uint4* columns = reinterpret_cast<const uint4*>(gemm_.input) + first_tile * 8 + piece;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, stage += panel_bytes, columns += 8) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const uint32_t target = kTokens == 8 ? swizzled(stage + token(i) * kPanelRowBytes + 16 * piece)
                                             : stage + panel_offset(token(i), piece);
        copy_async_if(token(i) < count_, target, columns + rows_[i]);
      }
    }
  }

 private:
  static constexpr int kRounds = kTokens / (4 * kWarps);

  __device__ __forceinline__ int token(int round) const { return first_ + round * 4 * kWarps; }

  const Gemm& gemm_;
  int first_;
  int count_;
  uint32_t rows_[kRounds];  // offsets in pieces of 16 bytes
};

}  // namespace sluice::cuda
