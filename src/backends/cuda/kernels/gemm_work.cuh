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

// Of a GEMM without Gemm::groups, which has `count` rows.
__device__ __forceinline__ int dense_groups(const Gemm& gemm, int count) {
  return gemm.has_one_group() ? 1 : (count + gemm.tiling.tokens - 1) / gemm.tokens;
}

// The rows of such a GEMM's `output`, and its `run` of strips.
__device__ __forceinline__ TokenGroup dense_group(const Gemm& gemm, int count, unsigned output, unsigned& run) {
  run = output;
  if (gemm.has_one_group()) return {0, 0, max(count, 1), 0};
  const unsigned band = output / gemm.runs & -kBandGroups, in_band = output - band * gemm.runs.value();
  const unsigned band_groups = min(kBandGroups, dense_groups(gemm, count) - band);
  const int first = (band + in_band % band_groups) * gemm.tiling.tokens;
  run = in_band / band_groups;
  return {0, first, min(gemm.tiling.tokens, count - first), first};
}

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
// divisions and a load, so the lanes find 32 at once. Without kRows the items lack their rows, and come sooner.
template <bool kRows = true>
class GemmWork {
 public:
  __device__ __forceinline__ GemmWork(const Gemm& gemm, uint64_t* stamp) : gemm_(gemm), stamp_(stamp) {}

  __device__ __forceinline__ bool at_first() const { return taken_ == 1; }

  // Called by the whole warp. False when no item is left.
  __device__ __forceinline__ bool next(GemmItem& item) {
    if (taken_ % 32 == 0) find(blockIdx.x + (taken_ + lane_index()) * gridDim.x);
    const auto take = [&](uint32_t field) { return __shfl_sync(kAllLanes, field, taken_ % 32); };
    const uint32_t rows = kRows ? take(rows_) : 0, strips = take(strips_), tiles = take(tiles_);
    item.index = blockIdx.x + taken_ * gridDim.x;
    item.segment = strips >> 29;
    item.group = {static_cast<int>(strips >> 19 & 0x3FF), static_cast<int>(rows >> 8), static_cast<int>(rows & 0xFF),
                  static_cast<int>(kRows ? take(inputs_) : 0)};
    item.first_strip = strips & 0x7FFFF;
    item.strips =
        min(gemm_.segments[item.segment].item_strips, gemm_.segments[item.segment].weights.strips - item.first_strip);
    item.first_tile = tiles >> 16;
    item.end_tile = tiles & 0xFFFF;
    ++taken_;
    return item.end_tile > 0;
  }

 private:
  __device__ __forceinline__ void find(unsigned index) {
    const GemmTiling& tiling = gemm_.tiling;
    const bool split = gemm_.splits_of(index) > 1;
    const unsigned output = split ? index / gemm_.splits : index - tiling.split_outputs * (tiling.splits - 1);
    const auto load_count = [&] { return __ldcg(gemm_.count); };
    TokenGroup group{};
    unsigned run = output % gemm_.runs;
    bool exists = false;
    if (!gemm_.groups) {
      const int count = kRows || !gemm_.has_one_group() ? load_count() : 0;
      exists = output < dense_groups(gemm_, count) * gemm_.items;
      if (exists) group = dense_group(gemm_, count, output, run);
    }

    int segment = 0, first_run = 0, item_strips = gemm_.segments[0].item_strips;
#pragma unroll 1
    for (int i = 1, start = gemm_.segments[0].items; i < gemm_.segment_count; start += gemm_.segments[i++].items) {
      if (run >= start) segment = i, first_run = start, item_strips = gemm_.segments[i].item_strips;
    }
    const int k_tiles = gemm_.segments[0].weights.k_tiles, piece = index % gemm_.splits;
    const auto edge = [&](int i) { return min(gemm_.stages.value() * i / gemm_.splits * tiling.stage_tiles, k_tiles); };
    strips_ = segment << 29 | (run - first_run) * item_strips;
    tiles_ = split ? edge(piece) << 16 | edge(piece + 1) : k_tiles;

    if (gemm_.groups) {
      const int which = output / gemm_.runs;
      const int4* entry = reinterpret_cast<const int4*>(gemm_.groups + min(which, gemm_.rows - 1));
      pin(strips_, tiles_, entry);
      if (gemm_.just_routed) await_predecessor(stamp_);
      const int4 fields = __ldcg(entry);  // without waiting for the count
      exists = which < load_count();
      if (exists) group = {fields.x, fields.y, fields.z, fields.w};
    }
    if (!exists) tiles_ = 0;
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
