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
  if (gemm.packs_inputs && group.count <= kMostPackedInputs) return group.inputs >> 8 * token & 0xFF;
  return gemm.gather ? __ldcg(gemm.gather + group.inputs + token) : group.first + token;
}

__device__ __forceinline__ float inverse_rms(const Staging& norm, double squares) {
  return fast_rsqrt(static_cast<float>(squares) * norm.inverse_width + norm.eps);
}

// What the products of an input row are multiplied by.
__device__ __forceinline__ float input_factor(const Gemm& gemm, int row) {
  const Staging& norm = gemm.input_norm;
  const float scale = gemm.input_scales ? __ldcg(gemm.input_scales + row) : 1;
  return scale * inverse_rms(norm, norm.squares ? __ldcg(norm.squares + row * norm.squares_stride) : 0);
}

// The sums of squares of a group's input rows. Lane i % 32 has token i's, so that a few loads serve a whole warp.
template <int kTokens>
struct InputSquares {
  static constexpr int kCount = ceil_div(kTokens, 32);
  double sums[kCount];

  __device__ __forceinline__ void load(const Gemm& gemm, const TokenGroup& group) {
    const Staging& norm = gemm.input_norm;
    int rows[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = input_row(gemm, group, min(32 * i + lane_index(), group.count - 1));
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = norm.squares ? __ldcg(norm.squares + rows[i] * norm.squares_stride) : 0;
  }

  // 1 / rms of this lane's token among the `block`th 32.
  __device__ __forceinline__ float factors(const Gemm& gemm, int block) const {
    return inverse_rms(gemm.input_norm, sums[block]);
  }
};

// One warp's walk over its block's items: block b takes items b, b + blocks, and so on. Finding an item takes several
// divisions and a load, so the lanes find 32 at once.
class GemmWork {
 public:
  __device__ __forceinline__ GemmWork(const Gemm& gemm, uint64_t* stamp) : gemm_(gemm), stamp_(stamp) {}

  __device__ __forceinline__ bool at_first() const { return taken_ == 1; }

  // Called by the whole warp. False when no item is left.
  __device__ __forceinline__ bool next(GemmItem& item) {
    if (taken_ % 32 == 0) find(blockIdx.x + (taken_ + lane_index()) * gridDim.x);
    const auto take = [&](uint32_t field) { return __shfl_sync(kAllLanes, field, taken_ % 32); };
    const uint32_t rows = take(rows_), strips = take(strips_), tiles = take(tiles_);
    item.index = blockIdx.x + taken_ * gridDim.x;
    item.segment = strips >> 29;
    item.group = {static_cast<int>(strips >> 19 & 0x3FF), static_cast<int>(rows >> 8), static_cast<int>(rows & 0xFF),
                  static_cast<int>(take(inputs_))};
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
    const unsigned splits = gemm_.splits_of(index), split = index % splits;
    const unsigned output = splits > 1 ? index / splits : index - tiling.split_outputs * (tiling.splits - 1);
    TokenGroup group{};
    int run = output % gemm_.items, which = output / gemm_.items;
    const auto load_count = [&] { return __ldcg(gemm_.count); };
    if (!gemm_.groups) {
      const int count = load_count();

      const int band = output / (kBandGroups * gemm_.items) * kBandGroups, in_band = output - band * gemm_.items;
      const int band_groups = min(kBandGroups, ceil_div(count, tiling.tokens) - band);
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
    const auto edge = [&](unsigned i) { return min(stages * i / splits * tiling.stage_tiles, k_tiles); };
    strips_ = segment << 29 | (run - first_run) * item_strips;
    tiles_ = edge(split) << 16 | edge(split + 1);

    if (gemm_.groups) {
      const int4* entry = reinterpret_cast<const int4*>(gemm_.groups + min(which, gemm_.rows - 1));
      pin(strips_, tiles_, entry);
      if (gemm_.just_routed) await_predecessor(stamp_);
      const int4 fields = __ldcg(entry);  // without waiting for the count
      if (which < load_count()) group = {fields.x, fields.y, fields.z, fields.w};
    }
    strips_ |= group.expert << 19;
    rows_ = group.first << 8 | group.count;
    inputs_ = group.inputs;
  }

  const Gemm& gemm_;
  uint64_t* stamp_;
  int taken_ = 0;
  uint32_t rows_, strips_, tiles_, inputs_;  // this lane's item, packed to save registers
};

}  // namespace sluice::cuda
