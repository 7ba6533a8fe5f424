#pragma once

#include "backends/cuda/kernels/gemm_loaders.cuh"
#include "backends/cuda/kernels/wgmma/work.cuh"

// The warpgroup that feeds the `wgmma` GEMM: a warp for the weights, one that briefs the multiplying warps, so that
// they never wait for global memory, and two for the inputs, of which the second is spare unless they are gathered.
namespace sluice::cuda {

struct alignas(16) Brief {
  enum Part { kItem, kFactors };  // the latter are needed only once the item is multiplied

  float row_scales[kMostWgmmaFeatures];
  float factors[kMostWgmmaTokens];  // of each token: 1 / rms, and the scale of its FP8 input
  GemmItem item;                    // without tiles after the last
};

static_assert(kBriefs * (sizeof(Brief) + Ring::kBarrierBytes) + 16 <= kBriefsBytes);

template <int kTokens, int kFeatures>
__device__ __forceinline__ void write_briefs(const Gemm& gemm, Ring briefs, uint64_t* stamp) {
  const int lane = lane_index();
  const auto post = [&](const GemmItem& item) {
    briefs.await_free();
    if (lane == 0) at_shared<Brief>(briefs.data())->item = item;
    briefs.full(Brief::kItem).arrive();
  };
  // Once a block has stored its last part, it tells the others. That waits for the stores to land.
  bool has_parts = false;
  const auto advance = [&](bool split) {
    briefs.advance();
    if (!std::exchange(has_parts, split) || split) return;
    static_assert(kBriefs == 2);  // so this is the brief before
    briefs.await_free();
    if (lane == 0) count_up(gemm.arrivals);
  };
  bool waited = false;
  for_each_item(gemm, true, stamp, [&](const GemmItem& item) {
    const float* row_scales =
        gemm.segments[item.segment].weights[item.group.expert].row_scales + item.first_strip * kStripRows;
    post(item);
    Brief& brief = *at_shared<Brief>(briefs.data());
#pragma unroll
    for (int i = 4 * lane; i < kFeatures; i += 4 * 32) {
      copy_async(shared_address(brief.row_scales + i), row_scales + i, i < item.strips * kStripRows);
    }
    if (!std::exchange(waited, true)) await_predecessor(stamp);
    constexpr int kRounds = ceil_div(kTokens, 32);
    int rows[kRounds];
    float factors[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      rows[i] = 32 * i + lane < item.group.count ? input_row(gemm, item.group, 32 * i + lane) : 0;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) factors[i] = input_factor(gemm, rows[i]);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) brief.factors[32 * i + lane] = factors[i];
    await_all_copies();
    briefs.full(Brief::kFactors).arrive();
    advance(item.index != kWhole);
  });
  post({});
  advance(false);
}

template <int kTokens, bool kFp8>
__device__ __forceinline__ void load_inputs(const Gemm& gemm, const GemmMaps& maps, Ring ring, int warp,
                                            uint64_t* stamp) {
  const GemmTiling& tiling = gemm.tiling;
  constexpr int kPanelTiles = kFp8 ? 2 : 1;
  bool waited = false, copies = !tiling.paired || blockIdx.x % 2 == 0;
  for_each_item(gemm, !gemm.maps_input(), stamp, [&](const GemmItem& item) {
    const auto for_each_stage = [&](auto fill) {
      if (!std::exchange(waited, true)) await_predecessor(stamp);
#pragma unroll 1
      for (int tile = item.first_tile; tile < item.end_tile; tile += tiling.stage_tiles, ring.advance()) {
        ring.await_free();
        fill(tile / kPanelTiles);
      }
    };
    if (gemm.maps_input()) {
      // The blocks of a pair take turns to copy for both.
      return for_each_stage([&](int panel) {
        if (is_elected()) {
          ring.full(kInputs).expect(tiling.stage_input_bytes());
          if (copies)
            copy_shared_box(ring.data(), maps.input, {0, item.group.first, panel}, ring.full(kInputs), tiling.paired);
        }
        copies ^= tiling.paired;
      });
    }
    if constexpr (kTokens <= kMostGatheredTokens) {
      RowCopier<kTokens, 2> copier(gemm, item.group, item.first_tile / kPanelTiles, warp);
      for_each_stage([&](int) {
        const int panels = tiling.stage_tiles / kPanelTiles;
        kFp8 || panels == 1 ? copier.copy_next(ring.data(), 1) : copier.template copy_next<2>(ring.data(), panels);
        ring.full(kInputs).arrive_after_copies();
      });
    }
  });
  await_all_copies();
  // The block must outlive its partner's arrivals at its barriers.
  for (int i = 0; tiling.paired && i < tiling.stages; ++i, ring.advance()) ring.await_free();
}

}  // namespace sluice::cuda
