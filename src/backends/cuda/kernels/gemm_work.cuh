#pragma once

#include "backends/cuda/kernels/primitives.cuh"

namespace sluice::cuda {

struct GemmItem {
  int index;
  int segment;
  TokenGroup group;
  int first_strip, strips;
  int first_tile, end_tile;  // along K
};

__device__ __forceinline__ int input_row(const Gemm& gemm, const TokenGroup& group, int token) {
  return gemm.gather ? __ldcg(gemm.gather + group.first_gather + token) : group.first + token;
}

// One warp's walk over its block's items: block b takes items b, b + blocks, and so on. Finding an item takes several
// divisions and a load, so the lanes find 32 at once.
class GemmWork {
 public:
  __device__ __forceinline__ explicit GemmWork(const Gemm& gemm) : gemm_(gemm) {}

  __device__ __forceinline__ bool at_first() const { return taken_ == 1; }

  // Called by the whole warp. False when no item is left.
  __device__ __forceinline__ bool next(GemmItem& item) {
    if (taken_ % 32 == 0) find(blockIdx.x + (taken_ + lane_index()) * gridDim.x);
    const auto take = [&](uint32_t field) { return __shfl_sync(kAllLanes, field, taken_ % 32); };
    const uint32_t rows = take(rows_), strips = take(strips_), tiles = take(tiles_);
    item.index = blockIdx.x + taken_ * gridDim.x;
    item.segment = strips >> 29;
    item.group = {static_cast<int>(strips >> 19 & 0x3FF), static_cast<int>(rows >> 8), static_cast<int>(rows & 0xFF),
                  static_cast<int>(take(first_gather_))};
    item.first_strip = strips & 0x7FFFF;
    item.strips =
        min(gemm_.segments[item.segment].item_strips, gemm_.segments[item.segment].weights.strips - item.first_strip);
    item.first_tile = tiles >> 16;
    item.end_tile = tiles & 0xFFFF;
    ++taken_;
    return item.group.count > 0;
  }

 private:
  __device__ __forceinline__ void find(unsigned index) {
    const GemmTiling& tiling = gemm_.tiling;
    const unsigned output = index / tiling.splits, split = index % tiling.splits;
    const int count = __ldcg(gemm_.count);
    TokenGroup group{};
    int run = 0;
    if (gemm_.groups) {
      const int which = output / gemm_.items;
      group = load_struct(gemm_.groups + min(which, gemm_.rows - 1));  // without waiting for the count
      if (which >= count) group = {};
      run = output % gemm_.items;
    } else {
      // Items that run together cover a band of groups and a run of strips, so that both are shared through L2.
      constexpr int kBand = 8;
      const int band = output / (kBand * gemm_.items) * kBand, in_band = output - band * gemm_.items;
      const int band_groups = min(kBand, ceil_div(count, tiling.tokens) - band);
      if (in_band < band_groups * gemm_.items) {
        const int first = (band + in_band % band_groups) * tiling.tokens;
        group = {0, first, min(tiling.tokens, count - first), first};
        run = in_band / band_groups;
      }
    }

    int segment = 0, first_run = 0, item_strips = gemm_.segments[0].item_strips;
    for (int i = 1, start = gemm_.segments[0].items; i < gemm_.segment_count; start += gemm_.segments[i++].items) {
      if (run >= start) segment = i, first_run = start, item_strips = gemm_.segments[i].item_strips;
    }
    const unsigned k_tiles = gemm_.segments[0].weights.k_tiles, stages = ceil_div(k_tiles, tiling.stage_tiles);
    const auto edge = [&](unsigned i) { return min(stages * i / tiling.splits * tiling.stage_tiles, k_tiles); };
    rows_ = group.first << 8 | group.count;
    strips_ = segment << 29 | group.expert << 19 | (run - first_run) * item_strips;
    tiles_ = edge(split) << 16 | edge(split + 1);
    first_gather_ = group.first_gather;
  }

  const Gemm& gemm_;
  int taken_ = 0;
  uint32_t rows_, strips_, tiles_, first_gather_;  // this lane's item, packed to save registers
};

}  // namespace sluice::cuda
