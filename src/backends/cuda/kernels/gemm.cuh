#pragma once

#include <utility>

#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/gemm_direct_epilogue.cuh"
#include "backends/cuda/kernels/gemm_epilogue.cuh"
#include "backends/cuda/kernels/gemm_loaders.cuh"
#include "backends/cuda/kernels/launch.cuh"

// The one GEMM, for every format and any number of rows, dense or grouped by expert. It computes the transposed
// product: weights are decoded into registers as A, and tokens are the narrow B. Persistent blocks run three roles. One
// warp streams weights, and starts before the previous launch has ended; others copy inputs; eight multiply.
namespace sluice::cuda {

void launch_wgmma_gemm(const Gemm& gemm, const Queue& queue);

// One of the warps that multiply.
template <bool kWgmma, int kTokens, int kStrips>
class GemmWarp {
 public:
  __device__ __forceinline__ GemmWarp(const Gemm& gemm, const Ring& ring, float* buffer, int warp)
      : gemm_(gemm), tiling_(gemm.tiling), ring_(ring), buffer_(buffer), warp_(warp) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    GemmWork work(gemm_, stamp);
    GemmItem item;
    if (!work.next(item)) {
      await_predecessor(stamp);
      return linger(gemm_.idle_cycles);
    }
    do {
      Sums sums = {};
      const Walk walk = plan_walk(item);
      const auto await_inputs = [&] {
        if (work.at_first() && !gemm_.just_routed) await_predecessor(stamp);
      };
      const auto sum_over_k = [&] {
        with_codec(walk.packing, [&](auto codec) {
          if constexpr (kWgmma) {
            sum_by_wgmma<decltype(codec)>(sums, walk);
          } else {
            sum_by_mma<decltype(codec)>(sums, walk);
          }
        });
      };
      InputSquares<kTokens> squares;
      if constexpr (!kEager) {
        await_inputs();
        Epilogue::prefetch_residual(gemm_, item);
        squares.load(gemm_, item.group);
        sum_over_k();
        if (kWgmma && DirectEpilogue<kTokens, kStrips>::serves(gemm_, item)) {
          DirectEpilogue<kTokens, kStrips>::store(gemm_, item, sums, squares);
          continue;
        }
      }
      Epilogue epilogue(gemm_, item, buffer_);
      if constexpr (kEager) await_inputs();
      epilogue.load_residuals();
      if constexpr (kEager) {
        squares.load(gemm_, item.group);
        sum_over_k();
      }
      epilogue.store(sums, squares, !work.at_first());
    } while (work.next(item));
  }

 private:
  static constexpr int kTiles = kTokens / 8;
  // Whether registers suffice to prepare the epilogue first.
  static constexpr bool kEager = !kWgmma && kTiles * kStrips <= 4;
  using Epilogue = GemmEpilogue<kWgmma, kTokens, kStrips, gemm_chunk_tokens(kWgmma, kTokens, kStrips)>;
  static constexpr int kSteps = kStrips == 1 ? 2 : 1;  // of a batch of wgmma, which should outlast its latency
  using Sums = typename Epilogue::Sums;

  // This warp's way through an item's stages, in bytes.
  struct Walk {
    Packing packing;
    uint32_t strips[kStrips];  // offsets in a stage; strips past the item's end repeat its last, and are never stored
    int to_scales;
    uint32_t inputs;
    int length;   // of one strip
    int skipped;  // of each stage, before this warp's first tile
    int tile_step, panel_step, stage_step;
  };

  __device__ __forceinline__ Walk plan_walk(const GemmItem& item) const {
    const int shift = kWgmma ? 3 : tiling_.strip_warp_bits;
    const int k_warp = warp_ >> shift, k_warps = kGemmWarps >> shift,
              first_strip = (warp_ & (1 << shift) - 1) * kStrips;
    const int tokens = kTokens == 8 ? tiling_.tokens : kTokens, panel_bytes = tokens * kPanelRowBytes;
    Walk walk{.packing = gemm_.segments[item.segment].weights.packing};
    const int bytes = tile_bytes(walk.packing);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int held = min(first_strip + strip, item.strips - 1);
      walk.strips[strip] =
          in_register(tiling_.stage_input_bytes() + (held * tiling_.stage_tiles + k_warp) * bytes + 16 * lane_index());
    }
    walk.to_scales = in_register(distance_to_scales(walk.packing));
    walk.length = (item.end_tile - item.first_tile) * bytes;
    walk.stage_step = uniform(tiling_.stage_tiles * bytes);
    if constexpr (!kWgmma) {
      walk.inputs =
          in_register(k_warp * panel_bytes + (lane_index() % 8 & tokens - 1) * kPanelRowBytes + lane_index() / 8 * 16);
      walk.skipped = first_strip < item.strips ? k_warp * bytes : walk.length;
      walk.tile_step = in_register(k_warps * bytes);
      walk.panel_step = in_register(k_warps * panel_bytes);
    }
    return walk;
  }

  static __device__ __forceinline__ void linger(int cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) __nanosleep(200);
  }

  template <typename Codec>
  using Shares = std::array<typename Codec::Share, kStrips>;

  template <typename Codec>
  static __device__ __forceinline__ Shares<Codec> load(uint32_t tile, const Walk& walk) {
    Shares<Codec> shares;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      shares[strip] = Codec::load(tile + walk.strips[strip], walk.to_scales);
    return shares;
  }

  template <typename Codec>
  __device__ __forceinline__ void sum_by_mma(Sums& sums, const Walk& walk) {
    for (int left = walk.length; left > 0; left -= walk.stage_step, ring_.advance()) {
      uint32_t tile = ring_.data(), panel = tile + walk.inputs;
      const int end = tile + min(left, walk.stage_step) - walk.skipped;
      ring_.await_full(kWeights);
      ring_.await_full(kInputs);
#pragma unroll(kTiles* kStrips == 1 ? 2 : 1)
      for (; static_cast<int>(tile) < end; tile += walk.tile_step, panel += walk.panel_step) {
        multiply_now<Codec>(sums, load<Codec>(tile, walk), swizzled(panel));
      }
      ring_.free().arrive_as_warp();
    }
  }

  // Where the tensor cores are the limit, a batch stays in flight from one tile to the next. That costs registers,
  // since ptxas sets each codec's aside for the whole kernel. Elsewhere a tile ends by waiting, with the next already
  // loaded.
  template <typename Codec>
  __device__ __forceinline__ void sum_by_wgmma(Sums& sums, const Walk& walk) {
    constexpr int kBytes = tile_bytes(Codec::kPacking);
    constexpr bool kDrains = kTokens < 128;
    const bool fenced = uniform(!gemm_.maps_input());
    Barrier unreleased{0};
    for (int left = walk.length; left > 0; left -= walk.stage_step, ring_.advance()) {
      uint32_t tile = ring_.data(), panel = tile;
      const uint32_t last = tile + min(left, walk.stage_step) - kBytes;
      ring_.await_full(kWeights);
      Shares<Codec> shares;
      if constexpr (kDrains) shares = load<Codec>(tile, walk);
      ring_.await_full(kInputs);
      if (fenced) GroupCore::see_shared_writes();
#pragma unroll 1
      for (bool more = true; more; panel += kTokens * kPanelRowBytes) {
        if constexpr (!kDrains) shares = load<Codec>(tile, walk);
#pragma unroll
        for (int step = 0; step < 4; step += kSteps) {
          start_batch<Codec>(sums, shares, panel, step);
          if constexpr (!kDrains) {
            GroupCore::await<1>();
            if (step == 0) std::exchange(unreleased, Barrier{0}).arrive_as_warp();
          }
        }
        more = tile < last;
        tile = min(tile + kBytes, last);
        if constexpr (kDrains) {
          shares = load<Codec>(tile, walk);
          GroupCore::await<0>();
        }
      }
      if constexpr (kDrains) {
        ring_.free().arrive_as_warp();
      } else {
        unreleased = ring_.free();
      }
    }
    if constexpr (!kDrains) {
      GroupCore::await<0>();
      unreleased.arrive_as_warp();
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) GroupCore::settle(sums[strip]);
  }

  template <typename Codec>
  static __device__ __forceinline__ void multiply_now(Sums& sums, const Shares<Codec>& shares, uint32_t row) {
    constexpr bool kOneChain = kStrips * kTiles == 1;  // in which each product would wait for the one before
    float own[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment b[kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n) load_matrices(b[n], (row ^ half * 64) + n * 8 * kPanelRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int strip = i % kStrips, step = i / kStrips;
        Fragment a;
        Codec::decode(a, shares[strip], 2 * half + step);
#pragma unroll
        for (int n = 0; n < kTiles; ++n)
          mma(kOneChain ? own[step] : sums[strip][n], a, b[n][2 * step], b[n][2 * step + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 && kOneChain; ++i) sums[0][0][i] += own[0][i] + own[1][i];
  }

  template <typename Codec>
  static __device__ __forceinline__ void start_batch(Sums& sums, const Shares<Codec>& shares, uint32_t panel,
                                                     int step) {
    Fragment a[kSteps * kStrips];
#pragma unroll
    for (int i = 0; i < kSteps * kStrips; ++i) Codec::decode(a[i], shares[i % kStrips], step + i / kStrips);
    GroupCore::settle(a);
    GroupCore::begin();
#pragma unroll
    for (int i = 0; i < kSteps * kStrips; ++i)
      GroupCore::multiply<kTiles>(sums[i % kStrips], a[i], panel, step + i / kStrips);
    GroupCore::commit();
  }

  const Gemm& gemm_;
  const GemmTiling& tiling_;
  Ring ring_;
  float* buffer_;
  int warp_;
};

// A block that has a multiprocessor to itself has a whole warpgroup of loaders, which gives its registers to the rest.
constexpr int gemm_threads(int blocks_per_multiprocessor) {
  return 32 * (kGemmWarps + (blocks_per_multiprocessor == 1 ? 4 : 2));
}

template <bool kWgmma, int kTokens, int kStrips, int kBlocks = gemm_blocks_per_multiprocessor(kWgmma, kTokens, kStrips)>
__global__ void __launch_bounds__(gemm_threads(kBlocks), kBlocks)
    gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ GemmMaps maps, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  constexpr int kInputWarps = kBlocks == 1 ? 2 : 1;
  const GemmTiling& tiling = gemm.tiling;
  const Ring ring(shared, tiling.stages, tiling.stage_bytes);
  const int warp = warp_index();
  if (tiling.tensor_maps && warp < gemm.segment_count && is_elected()) prefetch_map(maps.weights[warp]);
  if (gemm.maps_input() && warp == kGemmWarps && is_elected()) prefetch_map(maps.input);
  static_assert(kGemmBarrierBytes == kMaxGemmStages * Ring::kBarrierBytes);
  if (gemm.groups && !gemm.just_routed) admit_successor();
  ring.initialise(kGemmWarps, tiling.tensor_maps ? 1 : 32, gemm.maps_input() ? 1 : 32 * kInputWarps);

  if (warp >= kGemmWarps) {
    if constexpr (kBlocks == 1) give_registers();
    if (warp == kGemmWarps) {
      stream_weights(gemm, maps, ring, stamp);
    } else if (warp <= kGemmWarps + kInputWarps) {
      stream_inputs<kTokens, kInputWarps>(gemm, maps, ring, warp - kGemmWarps - 1, stamp);
    }
  } else {
    if constexpr (kBlocks == 1) take_registers();
    auto* buffer = reinterpret_cast<float*>(shared + tiling.stages * tiling.stage_bytes + kGemmBarrierBytes);
    GemmWarp<kWgmma, kTokens, kStrips>(gemm, ring, buffer, warp).run(stamp);
  }
}

template <bool kWgmma>
void launch_gemm(const Gemm& gemm, const Queue& queue) {
  const GemmTiling& tiling = gemm.tiling;
  const unsigned threads = gemm_threads(gemm_blocks_per_multiprocessor(kWgmma, tiling.tokens, tiling.warp_strips));
  const Grid grid{dim3(tiling.blocks), threads, std::max(tiling.shared_bytes(), gemm.reserved_bytes)};
  dispatch<8, 16, 32, 64, 128>(std::max(tiling.tokens, 8), [&](auto tokens) {
    dispatch<1, 2, 3, 4>(tiling.warp_strips, [&](auto strips) {
      if constexpr (gemm_exists(kWgmma, tokens.value, strips.value)) {
        enqueue<gemm_kernel<kWgmma, tokens.value, strips.value>>(queue, grid, gemm, make_maps(gemm));
      }
    });
  });
}

}  // namespace sluice::cuda
