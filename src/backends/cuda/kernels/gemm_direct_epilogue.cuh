#pragma once

#include "backends/cuda/kernels/gemm_work.cuh"

namespace sluice::cuda {

// The short way out for a warp that has whole sums and no residual to add: straight from its registers, with no
// barrier, so that the two warpgroups drift apart and one stores while the other multiplies.
template <int kTokens, int kStrips>
class DirectEpilogue {
 public:
  using Sums = float[kStrips][kTokens / 8][4];

  static __device__ __forceinline__ bool serves(const Gemm& gemm, const GemmItem& item) {
    return gemm.residual == nullptr && gemm.splits_of(item.index) == 1;
  }

  static __device__ __forceinline__ void store(const Gemm& gemm, const GemmItem& item, const Sums& sums,
                                               const InputSquares<kTokens>& squares) {
    const int thread = fresh_thread_index();
    const GemmSegment& segment = gemm.segments[item.segment];
    const int own = thread / 32 * kStrips * kStripRows + thread % 32 / 4 * 2,
              feature = item.first_strip * kStripRows + own;
    const int left = min(item.strips * kStripRows - own, segment.width * (gemm.swiglu ? 2 : 1) - feature);
    const float* row_scales = segment.weights[item.group.expert].row_scales + feature;
    float2 scales[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      scales[strip] = strip * kStripRows < left
                          ? __ldg(reinterpret_cast<const float2*>(row_scales + strip * kStripRows))
                          : float2{};
    }

    // `Stored` holds the output for one pair of features.
    const auto store_all = [&](auto make) {
      using Stored = decltype(make(0.0F, 0.0F));
      const int first_token = thread % 32 % 4 * 2, stride = gemm.swiglu ? segment.stride : segment.stride / 2;
      Stored* row =
          reinterpret_cast<Stored*>(segment.output) + int64_t{item.group.first + first_token} * stride + feature / 2;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const int tile = i / 2, j = i % 2, token = first_token + 8 * tile + j;
        if (i % 8 == 0 && 8 * tile >= item.group.count) break;
        const float factor = __shfl_sync(kAllLanes, squares.factors(gemm, tile / 4), token);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          const Stored value = make(sums[strip][tile][j] * scales[strip].x * factor,
                                    sums[strip][tile][2 + j] * scales[strip].y * factor);
          if (token < item.group.count && strip * kStripRows < left) row[strip * kStripRows / 2] = value;
        }
        row += j == 0 ? stride : 7 * stride;
      }
    };
    if (gemm.swiglu) return store_all([](float gate, float up) { return narrow(silu(gate) * up); });
    if (segment.wide) return store_all([](float even, float odd) { return float2{even, odd}; });
    store_all([](float even, float odd) { return pack_bf16(even, odd); });
  }
};

}  // namespace sluice::cuda
