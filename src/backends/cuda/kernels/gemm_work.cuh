#pragma once

#include "backends/cuda/kernels/primitives.cuh"

namespace sluice::cuda {

struct GemmItem {
  const GemmSegment* segment;
  TokenGroup group;
  int first_strip, strips;
  int first_tile, end_tile;  // along K
  int output_index;          // the same for all splits of K
  int split;
};

__device__ __forceinline__ int input_row(const Gemm& gemm, int output_row) {
  return gemm.gather ? __ldcg(gemm.gather + output_row) : output_row;
}

// The items of a launch. Block b takes items b, b + blocks, and so on.
class GemmWork {
 public:
  __device__ explicit GemmWork(const Gemm& gemm) : gemm_(gemm), count_(uniform(__ldcg(gemm.count))) {
    groups_ = gemm.groups ? count_ : ceil_div(count_, gemm.tiling.tokens);
  }

  __device__ int size() const { return groups_ * gemm_.items * gemm_.tiling.splits; }
  __device__ bool reads_weights_once() const { return gemm_.groups ? gemm_.tiling.tokens <= 32 : groups_ == 1; }

  __device__ GemmItem operator[](int index) const {
    // Items that run together cover a band of groups and a run of strips, so both are shared through L2.
    constexpr int kBand = 8;
    const GemmTiling& tiling = gemm_.tiling;
    GemmItem item;
    item.output_index = index / tiling.splits;
    item.split = index % tiling.splits;
    const int band = item.output_index / (kBand * gemm_.items) * kBand;
    const int band_groups = min(kBand, groups_ - band);
    const int in_band = item.output_index - band * gemm_.items;
    const int group = band + in_band % band_groups;
    if (gemm_.groups) {
      const TokenGroup entry = load_struct(gemm_.groups + group);
      item.group = {uniform(entry.expert), uniform(entry.first), uniform(entry.count)};
    } else {
      item.group = {0, group * tiling.tokens, min(tiling.tokens, count_ - group * tiling.tokens)};
    }

    int run = in_band / band_groups;
    for (item.segment = gemm_.segments; run >= item.segment->items; ++item.segment) run -= item.segment->items;
    const PackedMatrix& weights = item.segment->weights;
    item.first_strip = run * item.segment->item_strips;
    item.strips = min(item.segment->item_strips, weights.strips - item.first_strip);
    item.first_tile = weights.k_tiles * item.split / tiling.splits;
    item.end_tile = weights.k_tiles * (item.split + 1) / tiling.splits;
    return item;
  }

 private:
  const Gemm& gemm_;
  int count_;
  int groups_;
};

}  // namespace sluice::cuda
