#pragma once

#include "backends/cuda/kernels/gemm_work.cuh"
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

// Needs nothing from the previous launch, unless that chose the experts.
__device__ __forceinline__ void stream_weights(const Gemm& gemm, const GemmMaps& maps, Ring ring, uint64_t* stamp) {
  const GemmTiling& tiling = gemm.tiling;
  const bool once = gemm.groups ? tiling.tokens <= 32 : gemm.rows <= tiling.tokens;
  Ring oldest = ring;
  int in_flight = 0;
  GemmWork work(gemm, stamp);
  for (GemmItem item; work.next(item);) {
    const GemmSegment& segment = gemm.segments[item.segment];
    if (work.at_first() && gemm.turn) {
      while (*static_cast<const volatile unsigned*>(gemm.turn) == 0) __nanosleep(100);
    }
    const float* row_scales = segment.weights[item.group.expert].row_scales + item.first_strip * kStripRows;
    if (lane_index() < 2 * item.strips) asm volatile("prefetch.global.L1 [%0];" ::"l"(row_scales + 8 * lane_index()));
    const int bytes = tile_bytes(segment.weights.packing), strip_bytes = tiling.stage_tiles * bytes;
    const int box_bytes = uniform(segment.item_strips * strip_bytes);
    for (int tile = item.first_tile; tile < item.end_tile; tile += tiling.stage_tiles, ring.advance()) {
      const uint32_t target = ring.data() + tiling.stage_input_bytes();
      if (in_flight == tiling.window) {
        oldest.await_full(kWeights);
        oldest.advance();
      } else {
        ++in_flight;
      }
      if (gemm.prefetch_cycles > 0 && work.at_first() && tile == item.first_tile + tiling.stages * tiling.stage_tiles) {
        prefetch_while_stalled(gemm, maps.weights[item.segment], item, tile, ring);
      }
      ring.await_free();

      if (tiling.tensor_maps) {
        if (is_elected()) {
          copy_box(target, maps.weights[item.segment], {tile, item.first_strip, item.group.expert}, box_bytes,
                   ring.full(kWeights), once);
        }
        continue;
      }
      const PackedMatrix weights = segment.weights[item.group.expert];
      for (int strip = 0; strip < item.strips; ++strip) {
        const std::byte* source = weights.tiles + (item.first_strip + strip) * weights.strip_bytes() + tile * bytes;
        for (int at = 16 * lane_index(); at < min(tiling.stage_tiles, item.end_tile - tile) * bytes; at += 16 * 32) {
          copy_async(target + strip * strip_bytes + at, source + at);
        }
      }
      ring.full(kWeights).arrive_after_copies();
    }
  }
  if (blockIdx.x == 0 && gemm.next_turn) *static_cast<volatile unsigned*>(gemm.next_turn) = 1;
  await_all_copies();
}

// Copies one item's input rows by cp.async, which can gather. Eight lanes copy one token's row of a panel.
template <int kTokens, int kWarps>
class RowCopier {
 public:
  __device__ __forceinline__ RowCopier(const Gemm& gemm, const TokenGroup& group, int warp)
      : gemm_(gemm), first_(4 * warp + lane_index() / 8), count_(group.count) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      rows_[i] = input_row(gemm, group, min(token(i), count_ - 1)) * gemm.segments[0].weights.k_tiles * 8;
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

template <int kTokens, int kWarps>
__device__ __forceinline__ void stream_inputs(const Gemm& gemm, const GemmMaps& maps, Ring ring, int warp,
                                              uint64_t* stamp) {
  const GemmTiling& tiling = gemm.tiling;
  const bool mapped = gemm.maps_input();
  if (mapped && warp > 0) return;
  GemmWork work(gemm, stamp);
  for (GemmItem item; work.next(item);) {
    const RowCopier<kTokens, kWarps> copier(gemm, item.group, warp);
    if (work.at_first()) await_predecessor(stamp);
    for (int tile = item.first_tile; tile < item.end_tile; tile += tiling.stage_tiles, ring.advance()) {
      ring.await_free();
      if (mapped) {
        if (is_elected())
          copy_box(ring.data(), maps.input, {item.group.first, tile, 0}, tiling.stage_input_bytes(), ring.full(kInputs),
                   false);
      } else {
        copier.copy(ring.data(), tile, min(tiling.stage_tiles, item.end_tile - tile));
        ring.full(kInputs).arrive_after_copies();
      }
    }
  }
  await_all_copies();
}

}  // namespace sluice::cuda
