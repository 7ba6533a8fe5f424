#pragma once

#include <utility>

#include "backends/cuda/kernels/codecs.cuh"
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
  __device__ __forceinline__ GemmWarp(const Gemm& gemm, const Ring& ring, std::byte* warp_sums, int warp)
      : gemm_(gemm), tiling_(gemm.tiling), ring_(ring), warp_sums_(warp_sums), warp_(warp) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    GemmWork work(gemm_);
    GemmItem item;
    bool busy = work.next(item);
    if (!gemm_.just_routed) await_predecessor(stamp);
    if (!busy) return linger(gemm_.idle_cycles);

    for (; busy; busy = work.next(item)) {
      Sums sums = {};
      const auto sum_over_k = [&] {
        with_codec(gemm_.segments[item.segment].weights.packing, [&](auto codec) { sum_item(codec, sums, item); });
        return join_warps(sums, !work.at_first()) && first_strip() < item.strips && join_blocks(sums, item);
      };
      double squares[ceil_div(kTokens, 32)];
      if constexpr (kTiles == 1) {
        // With so few rows latency is all, and registers are plenty.
        const Epilogue epilogue(gemm_, item, first_strip());
        const Residuals residuals = gemm_.residual ? epilogue.load_residuals(0) : Residuals{};
        epilogue.load_squares(squares, item.group);
        if (!sum_over_k()) continue;
        epilogue.with_ending([&](auto ending) { epilogue.template store<ending.value>(sums, 0, squares, residuals); });
      } else if (sum_over_k()) {
        const Epilogue epilogue(gemm_, item, first_strip());
        epilogue.load_squares(squares, item.group);
        epilogue.with_ending([&](auto ending) { store_tiles<ending.value>(epilogue, sums, squares); });
      }
    }
  }

 private:
  static constexpr int kTiles = kTokens / 8;
  using Sums = float[kStrips][kTiles][4];
  using Epilogue = GemmEpilogue<kStrips>;
  using Residuals = typename Epilogue::Residuals;

  __device__ __forceinline__ int tokens() const { return kTokens == 8 ? tiling_.tokens : kTokens; }
  __device__ __forceinline__ int strip_warps() const { return kWgmma ? kGemmWarps : tiling_.strip_warps; }
  __device__ __forceinline__ int strip_warp() const { return warp_ & (strip_warps() - 1); }
  __device__ __forceinline__ int first_strip() const { return strip_warp() * kStrips; }

  static __device__ __forceinline__ void linger(int cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) __nanosleep(200);
  }

  template <typename Codec>
  __device__ __forceinline__ void sum_item(Codec, Sums& sums, const GemmItem& item) {
    constexpr int kBytes = tile_bytes(Codec::kPacking);
    const int shift = __ffs(strip_warps()) - 1, k_warp = warp_ >> shift, k_warps = kGemmWarps >> shift;
    const int panel_bytes = tokens() * kPanelRowBytes;
    uint32_t strips[kStrips];  // offsets in a stage; strips past the item's end repeat its last, and are never stored
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int held = min(first_strip() + strip, item.strips - 1);
      strips[strip] = in_register(tiling_.stage_input_bytes() + (held * tiling_.stage_tiles + k_warp) * kBytes);
    }

    if constexpr (kWgmma) {
      Barrier unreleased{0};
      for (int left = item.end_tile - item.first_tile; left > 0; left -= tiling_.stage_tiles, ring_.advance()) {
        ring_.await_full();
        if (!gemm_.maps_input()) GroupCore::see_shared_writes();
        for (int i = 0; i < min(left, tiling_.stage_tiles); ++i) {
          multiply_async<Codec>(sums, ring_.data() + i * kBytes, strips, ring_.data() + i * panel_bytes, unreleased);
        }
        unreleased = ring_.free();
      }
      GroupCore::await<0>();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) GroupCore::settle(sums[strip]);
      unreleased.arrive_as_warp();
    } else {
      const uint32_t inputs =
          in_register(k_warp * panel_bytes + panel_offset(lane_index() % 8 & (tokens() - 1), lane_index() / 8));
      const int tile_step = in_register(k_warps * kBytes), panel_step = in_register(k_warps * panel_bytes);
      const int stage_span = first_strip() < item.strips ? (tiling_.stage_tiles - k_warp) * kBytes : 0;
      const int stage_step = tiling_.stage_tiles * kBytes, own = k_warp * kBytes;
      for (int left = (item.end_tile - item.first_tile) * kBytes; left > 0; left -= stage_step, ring_.advance()) {
        uint32_t tile = ring_.data(), panel = tile + inputs;
        const int end = tile + min(stage_span, left - own);
        ring_.await_full();
#pragma unroll 1
        for (; static_cast<int>(tile) < end; tile += tile_step, panel += panel_step)
          multiply_now<Codec>(sums, tile, strips, panel);
        ring_.free().arrive_as_warp();
      }
    }
  }

  template <typename Codec>
  static __device__ __forceinline__ void multiply_now(Sums& sums, uint32_t tile, const uint32_t (&strips)[kStrips],
                                                      uint32_t row) {
    typename Codec::Share shares[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) shares[strip] = Codec::load(tile + strips[strip]);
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
        for (int n = 0; n < kTiles; ++n) mma(sums[strip][n], a, b[n][2 * step], b[n][2 * step + 1]);
      }
    }
  }

  // Decodes one step while the last is being multiplied. The stage before is released as soon as it is done with.
  template <typename Codec>
  static __device__ __forceinline__ void multiply_async(Sums& sums, uint32_t tile, const uint32_t (&strips)[kStrips],
                                                        uint32_t panel, Barrier& unreleased) {
    typename Codec::Share shares[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) shares[strip] = Codec::load(tile + strips[strip]);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Fragment a[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) Codec::decode(a[strip], shares[strip], step);
      GroupCore::settle(a);
      GroupCore::begin();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) GroupCore::multiply<kTiles>(sums[strip], a[strip], panel, step);
      GroupCore::commit();
      GroupCore::await<1>();
      if (step == 0) std::exchange(unreleased, Barrier{0}).arrive_as_warp();
    }
  }

  template <Ending kEnding>
  static __device__ __forceinline__ void store_tiles(const Epilogue& epilogue, const Sums& sums,
                                                     const double* squares) {
    constexpr int kBatch = kStrips * kTiles <= 8 ? kTiles : kWgmma ? 8 : 2;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += kBatch) {
      Residuals residuals[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch && kEnding == Ending::residual; ++i) residuals[i] = epilogue.load_residuals(tile + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) epilogue.template store<kEnding>(sums, tile + i, squares, residuals[i]);
    }
  }

  // Calls visit(sum, offset) for each of this lane's sums that belongs to a token, to move them through memory.
  template <typename Visit>
  __device__ __forceinline__ void for_each_sum(Sums& sums, Visit visit) const {
    const int quad_lanes = min(ceil_div(tokens(), 2), 4);
    if (lane_index() % 4 >= quad_lanes) return;
    const int place = lane_index() / 4 * quad_lanes + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kStrips * kTiles; ++i) {
      visit(reinterpret_cast<float4&>(sums[i / kTiles][i % kTiles]), (i * 8 * quad_lanes + place) * 16);
    }
  }

  // Adds up the warps that split K. Returns whether this warp now has the sums.
  __device__ __forceinline__ bool join_warps(Sums& sums, bool buffer_was_used) const {
    if (strip_warps() == kGemmWarps) return true;
    const auto buffer = [&](int owner) { return warp_sums_ + (owner - strip_warps()) * tiling_.warp_sum_bytes(); };
    const bool leads = warp_ < strip_warps();
    if (buffer_was_used) synchronise_first<32 * kGemmWarps>();
    if (!leads) for_each_sum(sums, [&](float4& sum, int at) { *reinterpret_cast<float4*>(buffer(warp_) + at) = sum; });
    synchronise_first<32 * kGemmWarps>();
    for (int other = warp_ + strip_warps(); leads && other < kGemmWarps; other += strip_warps()) {
      for_each_sum(sums,
                   [&](float4& sum, int at) { accumulate(sum, 1, *reinterpret_cast<float4*>(buffer(other) + at)); });
    }
    return leads;
  }

  // Likewise across blocks. The last warp to arrive adds all splits in order, so the result does not depend on which.
  __device__ __forceinline__ bool join_blocks(Sums& sums, const GemmItem& item) const {
    if (tiling_.splits == 1) return true;
    const int index = item.index / tiling_.splits * strip_warps() + strip_warp();
    const auto buffer = [&](int split) {
      return gemm_.split_sums + (index * tiling_.splits + split) * tiling_.warp_sum_bytes();
    };
    for_each_sum(sums, [&](float4& sum, int at) {
      __stcg(reinterpret_cast<float4*>(buffer(item.index % tiling_.splits) + at), sum);
      sum = {};
    });
    if (!warp_arrives_last(gemm_.split_arrivals + index, tiling_.splits)) return false;

    constexpr int kBatch = kStrips * kTiles <= 2 ? 4 : kStrips * kTiles <= 4 ? 3 : 1;  // splits loaded at once
#pragma unroll 1
    for (int first = 0; first < tiling_.splits; first += kBatch) {
      for_each_sum(sums, [&](float4& sum, int at) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const float4 part = __ldcg(reinterpret_cast<const float4*>(buffer(min(first + i, tiling_.splits - 1)) + at));
          accumulate(sum, first + i < tiling_.splits ? 1 : 0, part);
        }
      });
    }
    return true;
  }

  const Gemm& gemm_;
  const GemmTiling& tiling_;
  Ring ring_;
  std::byte* warp_sums_;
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
  ring.initialise(stage_arrivals(gemm, kInputWarps), kGemmWarps);
  if (gemm.just_routed) await_predecessor(stamp);

  if (warp >= kGemmWarps) {
    if constexpr (kBlocks == 1) give_registers();
    if (warp == kGemmWarps) {
      stream_weights(gemm, maps, ring);
      if (gemm.prefetch.count > 0) {
        await_predecessor(stamp);
        prefetch_weights(gemm.prefetch);
      }
    } else if (warp <= kGemmWarps + kInputWarps) {
      stream_inputs<kTokens, kInputWarps>(gemm, maps, ring, warp - kGemmWarps - 1, stamp);
    }
  } else {
    if constexpr (kBlocks == 1) take_registers();
    std::byte* warp_sums = shared + tiling.stages * tiling.stage_bytes + kGemmBarrierBytes;
    GemmWarp<kWgmma, kTokens, kStrips>(gemm, ring, warp_sums, warp).run(stamp);
  }
}

template <bool kWgmma>
void launch_gemm(const Gemm& gemm, const Queue& queue) {
  const GemmTiling& tiling = gemm.tiling;
  const int threads = gemm_threads(gemm_blocks_per_multiprocessor(kWgmma, tiling.tokens, tiling.warp_strips));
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
