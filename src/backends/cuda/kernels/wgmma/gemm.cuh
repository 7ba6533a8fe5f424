#pragma once

#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/wgmma/epilogue.cuh"

// The GEMM for more than a few rows on Hopper. It has the packings and the stages of the `mma` one, but a block has its
// multiprocessor to itself. A warpgroup decodes a tile while another's products run.
namespace sluice::cuda {

template <int kTokens, int kStrips, int kWarpgroups, bool kFp8>
class Warpgroup {
 public:
  __device__ __forceinline__ Warpgroup(const Gemm& gemm, const Ring& ring) : gemm_(gemm), ring_(ring) {}

  __device__ __forceinline__ void run(const GemmMaps& maps, Ring briefs, uint32_t buffers, const Inbox& inbox) {
    for (;; briefs.advance()) {
      briefs.await_full(Brief::kItem);
      const Brief& brief = *at_shared<Brief>(briefs.data());
      if (uniform(brief.item.end_tile) == 0) break;

      Epilogue(gemm_, maps, brief, buffers).prefetch_residual();
      Sums sums = {};
      float2 factors[kStrips];
      multiply(sums, factors, brief.item);
      briefs.await_full(Brief::kFactors);
      Epilogue(gemm_, maps, brief, buffers).store(sums, factors, inbox);
      briefs.free().arrive();
      GroupCore::await<0>();  // nothing is pending, but this tells ptxas that the warp is converged
    }
  }

 private:
  static constexpr int kTiles = kTokens / 8, kNarrowTiles = narrow_tokens(kTokens) / 8;
  static constexpr int kPanelBytes = kTokens * kPanelRowBytes;
  using Epilogue = WgmmaEpilogue<kTokens, kStrips, kWarpgroups>;
  using Sums = typename Epilogue::Sums;

  // A warp's way through an item's stages, in bytes.
  struct Walk {
    uint32_t strips[kStrips];  // offsets in a stage; strips past the item's end repeat its last, and are never stored
    int to_scales;
    int tiles;
  };

  __device__ __forceinline__ void multiply(Sums& sums, float2 (&factors)[kStrips], const GemmItem& item) {
    const GemmSegment& segment = gemm_.segments[uniform(item.segment)];
    const Packing packing = segment.weights.packing;
    Walk walk{.to_scales = in_register(distance_to_scales(packing)), .tiles = uniform(item.end_tile - item.first_tile)};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int held = min(fresh_thread_index() / 32 * kStrips + strip, segment.item_strips - 1);
      walk.strips[strip] = in_register(gemm_.tiling.stage_input_bytes() +
                                       held * gemm_.tiling.stage_tiles * tile_bytes(packing) + 16 * lane_index());
      factors[strip] = {1, 1};
    }
    if constexpr (kNarrowTiles < kTiles) {
      if (uniform(item.group.count) <= 8 * kNarrowTiles) return multiply<kNarrowTiles>(sums, factors, walk, packing);
    }
    multiply<kTiles>(sums, factors, walk, packing);
  }

  // For the first kLive tiles of tokens.
  template <int kLive>
  __device__ __forceinline__ void multiply(Sums& sums, float2 (&factors)[kStrips], const Walk& walk, Packing packing) {
    if constexpr (!kFp8) {
      with_codec(packing, [&](auto codec) {
        if constexpr (kWarpgroups == 4) {
          multiply_in_turn<decltype(codec)>(sums, walk);
        } else {
          multiply_overlapped<decltype(codec), kLive>(sums, walk);
        }
      });
    } else if (packing == Packing::fp8) {
      multiply_fp8<Codec<Packing::fp8>, kLive>(sums, factors, walk);
    } else {
      multiply_fp8<Codec<Packing::fp8_block>, kLive>(sums, factors, walk);
    }
  }

  __device__ __forceinline__ void await_stage() const {
    ring_.await_full(kWeights);
    ring_.await_full(kInputs);
    if (!gemm_.maps_input()) GroupCore::see_shared_writes();
  }

  __device__ __forceinline__ void arrive(Barrier free) const {
    gemm_.tiling.paired ? free.arrive_in_pair() : free.arrive_as_warp();
  }

  static __device__ __forceinline__ void settle(Sums& sums) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) GroupCore::settle(sums[strip]);
  }

  // Four warpgroups hide each other's waits. With so few tokens the limit is the count of instructions.
  template <typename Codec>
  __device__ __forceinline__ void multiply_in_turn(Sums& sums, const Walk& walk) {
    static_assert(kStrips == 1);
    constexpr int kBytes = tile_bytes(Codec::kPacking);
    const int stage_tiles = gemm_.tiling.stage_tiles;
#pragma unroll 1
    for (int left = walk.tiles; left > 0; left -= stage_tiles, ring_.advance()) {
      uint32_t tile = ring_.data() + walk.strips[0];
      const uint32_t end = ring_.data() + stage_tiles * kPanelBytes;
      await_stage();
#pragma unroll 1
      for (uint32_t panel = ring_.data(); panel < end; panel += 2 * kPanelBytes, tile += 2 * kBytes) {
        const typename Codec::Share shares[2]{Codec::load(tile, walk.to_scales),
                                              Codec::load(tile + kBytes, walk.to_scales)};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          Fragment a[4];
#pragma unroll
          for (int step = 0; step < 4; ++step) Codec::decode(a[step], shares[i], step);
          GroupCore::settle(a);
          GroupCore::begin();
#pragma unroll
          for (int step = 0; step < 4; ++step)
            GroupCore::multiply<kTiles>(sums[0], a[step], panel, i * kPanelBytes / 32 + step);
          GroupCore::commit();
        }
        GroupCore::await<0>();
      }
      ring_.free().arrive_as_warp();
    }
    settle(sums);
  }

  // While one half of a tile is multiplied, the next is decoded. No product is in flight from one turn of the loop to
  // the next: ptxas would set each codec's registers aside for the whole kernel.
  template <typename Codec, int kLive>
  __device__ __forceinline__ void multiply_overlapped(Sums& sums, const Walk& walk) {
    constexpr int kBytes = tile_bytes(Codec::kPacking);
    typename Codec::Share shares[kStrips];
    Fragment halves[2][2 * kStrips];
    uint32_t tile = ring_.data(), panel = tile;
    const auto load = [&] {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        shares[strip] = Codec::load(tile + walk.strips[strip], walk.to_scales);
    };
    const auto decode = [&](int half) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) Codec::decode(halves[half][i], shares[i % kStrips], 2 * half + i / kStrips);
      GroupCore::settle(halves[half]);
    };
    const auto start = [&](int half) {
      GroupCore::begin();
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i)
        GroupCore::multiply<kLive>(sums[i % kStrips], halves[half][i], panel, 2 * half + i / kStrips);
      GroupCore::commit();
    };

    await_stage();
    load();
    decode(0);
#pragma unroll 1
    for (int left = walk.tiles; left > 0;) {
      start(0);
      decode(1);
      start(1);
      const Barrier free = ring_.free();
      const bool stage_ends = (--left & gemm_.tiling.stage_tiles - 1) == 0;
      tile += kBytes, panel += kPanelBytes;
      if (stage_ends) {
        ring_.advance();
        panel = ring_.data();
        tile = left > 0 ? panel : tile - kBytes;
        if (left > 0) await_stage();
      }
      load();
      GroupCore::await<1>();
      decode(0);
      if (stage_ends) {
        GroupCore::await<0>();
        arrive(free);
      }
      GroupCore::await<0>();  // behind a branch, or ptxas moves it before the decoding
    }
    settle(sums);
  }

  // A stage is one block of scales. The sums are kept in units of the current block's, so they need no second set of
  // registers.
  template <typename Codec, int kLive>
  __device__ __forceinline__ void multiply_fp8(Sums& sums, float2 (&units)[kStrips], const Walk& walk) {
    constexpr int kBytes = tile_bytes(Codec::kPacking);
    await_stage();
#pragma unroll 1
    for (int left = walk.tiles; left > 0; left -= 2) {
      const uint32_t stage = ring_.data();
      Fragment a[4 * kStrips];
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int strip = i % kStrips, tile = i / kStrips;
        const auto share = Codec::load(stage + walk.strips[strip] + tile * kBytes, walk.to_scales);
        Codec::raw(a[2 * tile * kStrips + strip], share, 0);
        Codec::raw(a[(2 * tile + 1) * kStrips + strip], share, 1);
        if (Codec::kPacking == Packing::fp8 || tile > 0) continue;
        const float2 next = Codec::raw_factors(share);
        const float even = __fdividef(units[strip].x, next.x), odd = __fdividef(units[strip].y, next.y);
        units[strip] = next;
#pragma unroll
        for (int j = 0; j < 4 * kLive; ++j) sums[strip][j / 4][j % 4] *= j % 4 < 2 ? even : odd;
      }
      GroupCore::settle(a);
      settle(sums);
      GroupCore::begin();
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i)
        GroupCore::multiply<kLive, true>(sums[i % kStrips], a[i], stage, i / kStrips);
      GroupCore::commit();
      const Barrier free = ring_.free();
      ring_.advance();
      if (left > 2) await_stage();
      GroupCore::await<0>();
      settle(sums);
      arrive(free);
    }
  }

  const Gemm& gemm_;
  Ring ring_;
};

template <int kTokens, int kStrips, int kWarpgroups, bool kFp8>
__global__ void __launch_bounds__(128 * (kWarpgroups + 1), 1)
    wgmma_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ GemmMaps maps, uint64_t* stamp) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte shared[];
  constexpr int kWarps = 4 * kWarpgroups;
  using Epilogue = WgmmaEpilogue<kTokens, kStrips, kWarpgroups>;
  const GemmTiling& tiling = gemm.tiling;
  // The briefs, the barriers, the epilogue's buffers, the stages, then the inbox.
  static_assert(kWgmmaHeadBytes % 1024 == 0);
  const uint32_t barriers = shared_address(shared) + kBriefsBytes, buffers = barriers + kGemmBarrierBytes;
  const Ring briefs(shared, kBriefs, sizeof(Brief));
  const Ring ring(buffers + kWarpgroups * wgmma_buffer_bytes(kTokens, kStrips), barriers, tiling.stages,
                  tiling.stage_bytes);
  const Barrier done{barriers - 16};
  const Inbox inbox{ring.data(), {barriers - 8}};
  const int warp = warp_index();
  touch_arguments(gemm, buffers);
  prefetch_maps(gemm, maps);
  if (warp == kWarps && is_elected()) {
    done.initialise(1);
    inbox.full.initialise(1);
  }
  briefs.prepare(32 * kWarps, 32, 32);
  ring.initialise(tiling.paired ? 2 * kWarps : kWarps, 1, gemm.maps_input() ? 1 : 64);
  if (tiling.team_size() > 1) synchronise_cluster();

  const bool meanwhile = Epilogue::joins_meanwhile(gemm);
  if (warp >= kWarps) {
    if constexpr (kWarpgroups == 2) give_registers();
    if (warp == kWarps) {
      WeightLoader<false> loader(gemm, maps, ring);
      for_each_item(gemm, false, stamp, [&](const GemmItem& item) { loader.load(item); });
      loader.finish();
      if (gemm.next.weights) prefetch_until(gemm.next, done);
    } else if (warp == kWarps + 1) {
      write_briefs<kTokens, kWarps * kStrips * kStripRows>(gemm, briefs, stamp);
    } else if (warp == kWarps + 2 || !gemm.maps_input()) {
      load_inputs<kTokens, kFp8>(gemm, maps, ring, warp - kWarps - 2, stamp);
    } else {
      prefetch_at_once(gemm.own);
    }
    if (!meanwhile || warp != kWarps + 3) return;
    await_predecessor(stamp);
  } else {
    if constexpr (kWarpgroups == 2) take_registers();
    if (threadIdx.x == 0) inbox.full.expect(Epilogue::inbox_bytes(tiling));
    if (warp < gemm.segment_count && gemm.maps_output(gemm.segments[warp]) && is_elected())
      prefetch_map(maps.outputs[warp]);
    await_predecessor(stamp);
    Warpgroup<kTokens, kStrips, kWarpgroups, kFp8>(gemm, ring).run(maps, briefs, buffers, inbox);
  }
  if (tiling.splits > 1 && meanwhile == (warp >= kWarps)) Epilogue::join_parts(gemm, meanwhile);
  await_stored_boxes();
  if (threadIdx.x == 0) done.arrive();
#endif
}

template <bool kFp8>
void launch_wgmma_gemm(const Gemm& gemm, const Queue& queue) {
  const GemmTiling& tiling = gemm.tiling;
  const auto launch_shape = [&]<size_t kIndex>() {
    constexpr WgmmaShape kShape = kWgmmaShapes[kIndex];
    if constexpr (kShape.fp8 == kFp8) {
      if (kShape != tiling.wgmma_shape()) return;
      const Grid grid{dim3(tiling.blocks()), 128 * (kShape.warpgroups + 1), tiling.shared_bytes(),
                      static_cast<unsigned>(tiling.team_size())};
      enqueue<wgmma_gemm_kernel<kShape.tokens, kShape.warp_strips, kShape.warpgroups, kFp8>>(queue, grid, gemm,
                                                                                             make_maps(gemm));
    }
  };
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) { (launch_shape.template operator()<kIndices>(), ...); }
  (std::make_index_sequence<kWgmmaShapes.size()>());
}

}  // namespace sluice::cuda
