#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/gemm_epilogue.cuh"
#include "backends/cuda/kernels/gemm_loaders.cuh"
#include "backends/cuda/kernels/launch.cuh"

// The GEMM on `mma`, for every format, dense or grouped by expert. It computes the transposed product: weights are
// decoded into registers as A, and tokens are the narrow B. Persistent blocks run three roles. One warp streams
// weights, and starts before the previous launch has ended; one copies inputs; eight multiply.
namespace sluice::cuda {
namespace {

// One of the warps that multiply.
template <int kTokens, int kStrips, bool kCoded>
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
          if constexpr (kCoded || decltype(codec)::kPacking < Packing::int4) sum<decltype(codec)>(sums, walk);
        });
      };
      InputSquares<kTokens> squares;
      if constexpr (!kEager) {
        await_inputs();
        squares.load(gemm_, item.group);
        sum_over_k();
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
  static constexpr bool kEager = kTiles * kStrips <= 4;
  using Epilogue = GemmEpilogue<kTokens, kStrips>;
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
    const int shift = tiling_.strip_warp_bits;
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
    walk.inputs =
        in_register(k_warp * panel_bytes + (lane_index() % 8 & tokens - 1) * kPanelRowBytes + lane_index() / 8 * 16);
    walk.skipped = first_strip < item.strips ? k_warp * bytes : walk.length;
    walk.tile_step = in_register(k_warps * bytes);
    walk.panel_step = in_register(k_warps * panel_bytes);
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
  __device__ __forceinline__ void sum(Sums& sums, const Walk& walk) {
    for (int left = walk.length; left > 0; left -= walk.stage_step, ring_.advance()) {
      uint32_t tile = ring_.data(), panel = tile + walk.inputs;
      const int end = tile + min(left, walk.stage_step) - walk.skipped;
      ring_.await_full(kWeights);
      ring_.await_full(kInputs);
#pragma unroll(kTiles* kStrips == 1 ? 2 : 1)
      for (; static_cast<int>(tile) < end; tile += walk.tile_step, panel += walk.panel_step) {
        multiply<Codec>(sums, load<Codec>(tile, walk), swizzled(panel));
      }
      ring_.free().arrive();  // racecheck follows only a thread's own arrival
    }
  }

  template <typename Codec>
  static __device__ __forceinline__ void multiply(Sums& sums, const Shares<Codec>& shares, uint32_t row) {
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

  const Gemm& gemm_;
  const GemmTiling& tiling_;
  Ring ring_;
  float* buffer_;
  int warp_;
};

__device__ __forceinline__ void stream_weights(const Gemm& gemm, const GemmMaps& maps, Ring ring, uint64_t* stamp) {
  WeightLoader<true> loader(gemm, maps, ring);
  GemmWork<false> work(gemm, stamp);
  for (GemmItem item; work.next(item);) {
    const float* row_scales =
        gemm.segments[item.segment].weights[item.group.expert].row_scales + item.first_strip * kStripRows;
    if (lane_index() < 2 * item.strips) asm volatile("prefetch.global.L1 [%0];" ::"l"(row_scales + 8 * lane_index()));
    loader.load(item);
  }
  loader.finish();
}

template <int kTokens>
__device__ __forceinline__ void stream_inputs(const Gemm& gemm, const GemmMaps& maps, Ring ring, uint64_t* stamp) {
  const GemmTiling& tiling = gemm.tiling;
  GemmWork work(gemm, stamp);
  for (GemmItem item; work.next(item);) {
    RowCopier<kTokens, 1> copier(gemm, item.group, item.first_tile, 0);
    if (work.at_first()) await_predecessor(stamp);
    for (int tile = item.first_tile; tile < item.end_tile; tile += tiling.stage_tiles, ring.advance()) {
      ring.await_free();
      if (!gemm.maps_input()) {
        copier.copy_next(ring.data(), min(tiling.stage_tiles, item.end_tile - tile));
        ring.full(kInputs).arrive_after_copies();
      } else if (is_elected()) {
        ring.full(kInputs).expect(tiling.stage_input_bytes());
        copy_shared_box(ring.data(), maps.input, {0, item.group.first, tile}, ring.full(kInputs), false);
      }
    }
  }
  await_all_copies();
}

constexpr int kThreads = 32 * (kGemmWarps + 2);

// The coded formats' codecs make the wider tilings spill, so launches without them get a kernel without them.
template <int kTokens, int kStrips, bool kCoded>
__global__ void __launch_bounds__(kThreads, 2)
    mma_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ GemmMaps maps, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  const GemmTiling& tiling = gemm.tiling;
  const Ring ring(shared, tiling.stages, tiling.stage_bytes);
  const int warp = warp_index();
  prefetch_maps(gemm, maps);
  static_assert(kGemmBarrierBytes == kMaxGemmStages * Ring::kBarrierBytes);
  if (gemm.groups && !gemm.just_routed) admit_successor();
  ring.initialise(32 * kGemmWarps, tiling.tensor_maps ? 1 : 32, gemm.maps_input() ? 1 : 32);

  if (warp == kGemmWarps) {
    stream_weights(gemm, maps, ring, stamp);
  } else if (warp > kGemmWarps) {
    stream_inputs<kTokens>(gemm, maps, ring, stamp);
  } else {
    auto* buffer = reinterpret_cast<float*>(shared + tiling.stages * tiling.stage_bytes + kGemmBarrierBytes);
    GemmWarp<kTokens, kStrips, kCoded>(gemm, ring, buffer, warp).run(stamp);
  }
}

}  // namespace

void launch_mma_gemm(const Gemm& gemm, const Queue& queue) {
  const GemmTiling& tiling = gemm.tiling;
  const Grid grid{dim3(tiling.blocks()), kThreads, std::max(tiling.shared_bytes(), gemm.reserved_bytes)};
  const bool any_coded = std::any_of(gemm.segments, gemm.segments + gemm.segment_count, [](const GemmSegment& segment) {
    return segment.weights.packing >= Packing::int4;
  });
  dispatch<8, 16, 32, 64>(std::max(tiling.tokens, 8), [&](auto tokens) {
    dispatch<1, 2, 3, 4>(tiling.warp_strips, [&](auto strips) {
      if constexpr (mma_exists(tokens.value, strips.value)) {
        dispatch<0, 1>(any_coded, [&](auto coded) {
          enqueue<mma_gemm_kernel<tokens.value, strips.value, coded.value>>(queue, grid, gemm, make_maps(gemm));
        });
      }
    });
  });
}

}  // namespace sluice::cuda
