#pragma once

#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/gemm_epilogue.cuh"
#include "backends/cuda/kernels/launch.cuh"

// The one GEMM, for every format and any number of rows, dense or grouped by expert. It computes the transposed
// product: weights are decoded into registers as A, and tokens are the narrow B. Persistent blocks run three roles. One
// warp streams weights, and starts before the previous launch has ended; others copy inputs; eight multiply.
namespace sluice::cuda {

void launch_wgmma_gemm(const Gemm& gemm, const Queue& queue);

template <bool kWgmma, int kTokens, int kStrips>
class GemmBlock {
 public:
  static constexpr int kBlocks = gemm_blocks_per_multiprocessor(kWgmma, kTokens, kStrips);
  static constexpr bool kTradesRegisters = kBlocks == 1;
  static constexpr int kThreads = 32 * (kGemmWarps + (kTradesRegisters ? 4 : 2));

  __device__ __forceinline__ GemmBlock(const Gemm& gemm, std::byte* shared)
      : gemm_(gemm),
        tiling_(gemm.tiling),
        inputs_(shared),
        weights_(inputs_ + tiling_.stages * tiling_.stage_input_bytes()),
        warp_sums_(weights_ + tiling_.stages * tiling_.stage_weight_bytes + kGemmBarrierBytes),
        ring_(warp_sums_ - kGemmBarrierBytes, tiling_.stages) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    ring_.initialise(kPiecesArrivals + 32 * kInputWarps, kGemmWarps);
    if (gemm_.just_routed) await_predecessor(stamp);
    const GemmWork work(gemm_);
    const int warp = warp_index();
    if (warp >= kGemmWarps) {
      if constexpr (kTradesRegisters) give_registers();
      if (warp == kGemmWarps) {
        stream_weights(work);
      } else if (warp <= kGemmWarps + kInputWarps) {
        copy_inputs(work, warp - kGemmWarps - 1, stamp);
      }
    } else {
      if constexpr (kTradesRegisters) take_registers();
      multiply(work, warp, stamp);
    }
  }

 private:
  static constexpr int kTiles = kTokens / 8;
  static constexpr int kInputWarps = kTradesRegisters ? 2 : 1;
  using Sums = float[kStrips][kTiles][4];
  using Epilogue = GemmEpilogue<kStrips>;
  using Residuals = typename Epilogue::Residuals;

  __device__ __forceinline__ int tokens() const { return kTokens == 8 ? tiling_.tokens : kTokens; }
  __device__ __forceinline__ int panel_bytes() const { return tokens() * kPanelRowBytes; }

  __device__ __forceinline__ uint32_t stage_inputs() const {
    return shared_address(inputs_) + ring_.stage() * tiling_.stage_input_bytes();
  }

  __device__ __forceinline__ std::byte* stage_weights() const {
    return weights_ + ring_.stage() * tiling_.stage_weight_bytes;
  }

  __device__ __forceinline__ void stream_weights(const GemmWork& work) {
    for (int index = blockIdx.x; index < work.size(); index += gridDim.x) {
      const GemmItem item = work[index];
      const PackedMatrix weights = item.segment->weights[item.group.expert];
      const int bytes = tile_bytes(weights.packing);
      for (int tile = item.first_tile; tile < item.end_tile; tile += tiling_.stage_tiles) {
        ring_.await_free();
        copy_pieces({.target = shared_address(stage_weights()),
                     .target_stride = tiling_.stage_tiles * bytes,
                     .source = weights.tiles + item.first_strip * weights.strip_bytes() + tile * bytes,
                     .source_stride = weights.strip_bytes(),
                     .bytes = min(tiling_.stage_tiles, item.end_tile - tile) * bytes,
                     .count = item.strips},
                    ring_.full(), work.reads_weights_once());
        ring_.advance();
      }
    }
    // Memory would now idle until the next GEMM has started.
    const Prefetch& next = gemm_.prefetch;
    const int busy_blocks = min(gridDim.x, work.size());
    for (int piece = blockIdx.x + lane_index() * busy_blocks; blockIdx.x < busy_blocks && piece < next.count;
         piece += 32 * busy_blocks) {
      prefetch_to_l2(next.start + piece * next.stride, next.bytes);
    }
    await_all_copies();
  }

  // Eight lanes copy one token's row of a panel. Each lane looks up one or two tokens' rows for the others.
  __device__ __forceinline__ void copy_inputs(const GemmWork& work, int warp, uint64_t* stamp) {
    constexpr int kBlocksOf32 = ceil_div(kTokens, 32 * kInputWarps);
    const int lane = lane_index();
    for (int index = blockIdx.x; index < work.size(); index += gridDim.x) {
      const GemmItem item = work[index];
      uint32_t rows[kBlocksOf32];  // offsets in pieces of 16 bytes
#pragma unroll
      for (int block = 0; block < kBlocksOf32; ++block) {
        const int token = 32 * (block * kInputWarps + warp) + lane;
        rows[block] = token < item.group.count
                          ? input_row(gemm_, item.group.first + token) * item.segment->weights.k_tiles * 8
                          : 0;
      }
      if (index == blockIdx.x) await_predecessor(stamp);
      for (int tile = item.first_tile; tile < item.end_tile; tile += tiling_.stage_tiles) {
        const int tiles = min(tiling_.stage_tiles, item.end_tile - tile);
        const uint4* columns = reinterpret_cast<const uint4*>(gemm_.input) + tile * 8 + lane % 8;
        ring_.await_free();
#pragma unroll
        for (int block = 0; block < kBlocksOf32; ++block) {
          const int first = 32 * (block * kInputWarps + warp);
#pragma unroll
          for (int quad = 0; quad < min(kTokens, 32); quad += 4) {
            if (first + quad >= item.group.count) break;
            const int token = first + quad + lane / 8;
            const uint4* source = columns + __shfl_sync(kAllLanes, rows[block], quad + lane / 8);
            const uint32_t target = stage_inputs() + panel_offset(token, lane % 8);
#pragma unroll 1
            for (int i = 0; i < tiles && token < item.group.count; ++i)
              copy_async(target + i * panel_bytes(), source + 8 * i);
          }
        }
        ring_.full().arrive_after_copies();
        ring_.advance();
      }
    }
    await_all_copies();
  }

  __device__ __forceinline__ void multiply(const GemmWork& work, int warp, uint64_t* stamp) {
    const int strip_warp = warp & (tiling_.strip_warps - 1), k_warp = warp / tiling_.strip_warps;
    const int first_strip = strip_warp * kStrips;
    if (blockIdx.x >= work.size() && !gemm_.just_routed) await_predecessor(stamp);
    for (int index = blockIdx.x; index < work.size(); index += gridDim.x) {
      const GemmItem item = work[index];
      if (index == blockIdx.x && !gemm_.just_routed) await_predecessor(stamp);
      Sums sums = {};
      const auto sum_over_k = [&] {
        with_codec(item.segment->weights.packing,
                   [&](auto codec) { sum_item(codec, sums, item, first_strip, k_warp); });
        return join_warps(sums, warp, index != blockIdx.x) && first_strip < item.strips &&
               join_blocks(sums, item, strip_warp);
      };
      double squares[ceil_div(kTokens, 32)];
      if constexpr (kTiles == 1) {
        // With so few rows latency is all, and registers are plenty.
        const Epilogue epilogue(gemm_, item, first_strip);
        const Residuals residuals = gemm_.residual ? epilogue.load_residuals(0) : Residuals{};
        epilogue.load_squares(squares, item.group);
        if (!sum_over_k()) continue;
        epilogue.with_ending([&](auto ending) { epilogue.template store<ending.value>(sums, 0, squares, residuals); });
      } else if (sum_over_k()) {
        const Epilogue epilogue(gemm_, item, first_strip);
        epilogue.load_squares(squares, item.group);
        epilogue.with_ending([&](auto ending) { store_tiles<ending.value>(epilogue, sums, squares); });
      }
    }
  }

  template <Ending kEnding>
  static __device__ __forceinline__ void store_tiles(const Epilogue& epilogue, const Sums& sums,
                                                     const double* squares) {
    constexpr int kBatch = kTradesRegisters || kStrips == 1 ? std::min(kTiles, 8) : kStrips * kTiles <= 8 ? kTiles : 2;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += kBatch) {
      Residuals residuals[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch && kEnding == Ending::residual; ++i) residuals[i] = epilogue.load_residuals(tile + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) epilogue.template store<kEnding>(sums, tile + i, squares, residuals[i]);
    }
  }

  template <typename Codec>
  __device__ __forceinline__ void sum_item(Codec, Sums& sums, const GemmItem& item, int first_strip, int k_warp) {
    const int bytes = tile_bytes(item.segment->weights.packing);
    const int k_warps = kGemmWarps / tiling_.strip_warps;
    int strip_offsets[kStrips];  // strips past the item's end repeat its last, and are never stored
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      strip_offsets[strip] = min(first_strip + strip, item.strips - 1) * tiling_.stage_tiles * bytes;
    }

    int unreleased = -1;
    for (int tile = item.first_tile; tile < item.end_tile; tile += tiling_.stage_tiles) {
      const int tiles = min(tiling_.stage_tiles, item.end_tile - tile);
      ring_.await_full();
      if constexpr (kWgmma) {
        GroupCore::see_shared_writes();
        for (int i = 0; i < tiles; ++i) {
          multiply_async<Codec>(sums, stage_weights() + i * bytes, strip_offsets, stage_inputs() + i * panel_bytes());
          if (i == 0 && unreleased >= 0) ring_.release(unreleased);
        }
        unreleased = ring_.stage();
      } else {
#pragma unroll(kStrips* kTiles <= 2 ? 2 : 1)
        for (int i = k_warp; i < tiles && first_strip < item.strips; i += k_warps) {
          multiply_now<Codec>(sums, stage_weights() + i * bytes, strip_offsets, stage_inputs() + i * panel_bytes());
        }
        ring_.release(ring_.stage());
      }
      ring_.advance();
    }
    if constexpr (kWgmma) {
      GroupCore::await<0>();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) GroupCore::settle(sums[strip]);
      ring_.release(unreleased);
    }
  }

  template <typename Codec>
  __device__ __forceinline__ void multiply_now(Sums& sums, const std::byte* tile, const int (&strip_offsets)[kStrips],
                                               uint32_t panel) const {
    const int row = lane_index() % 8 & (tokens() - 1);
    typename Codec::Share shares[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) shares[strip] = Codec::load(tile + strip_offsets[strip]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment a[kStrips][2];
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) Codec::decode(a[i / 2][i % 2], shares[i / 2], 2 * half + i % 2);
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        Fragment b;
        load_matrices(b, panel + panel_offset(row, 4 * half + lane_index() / 8) + n * 8 * kPanelRowBytes);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip)
            mma(sums[strip][n], a[strip][step], b[2 * step], b[2 * step + 1]);
        }
      }
    }
  }

  // Decodes one step while the last is being multiplied. On return, all earlier tiles are done.
  template <typename Codec>
  __device__ __forceinline__ void multiply_async(Sums& sums, const std::byte* tile, const int (&strip_offsets)[kStrips],
                                                 uint32_t panel) const {
    typename Codec::Share shares[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) shares[strip] = Codec::load(tile + strip_offsets[strip]);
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
  __device__ __forceinline__ bool join_warps(Sums& sums, int warp, bool buffer_was_used) const {
    if (kWgmma || tiling_.strip_warps == kGemmWarps) return true;
    const auto buffer = [&](int owner) {
      return warp_sums_ + (owner - tiling_.strip_warps) * tiling_.warp_sum_bytes();
    };
    const bool leads = warp < tiling_.strip_warps;
    if (buffer_was_used) synchronise_first<32 * kGemmWarps>();
    if (!leads) for_each_sum(sums, [&](float4& sum, int at) { *reinterpret_cast<float4*>(buffer(warp) + at) = sum; });
    synchronise_first<32 * kGemmWarps>();
    for (int other = warp + tiling_.strip_warps; leads && other < kGemmWarps; other += tiling_.strip_warps) {
      for_each_sum(sums,
                   [&](float4& sum, int at) { accumulate(sum, 1, *reinterpret_cast<float4*>(buffer(other) + at)); });
    }
    return leads;
  }

  // Likewise across blocks. The last warp to arrive adds all splits in order, so the result does not depend on which.
  __device__ __forceinline__ bool join_blocks(Sums& sums, const GemmItem& item, int strip_warp) const {
    if (tiling_.splits == 1) return true;
    const int index = item.output_index * tiling_.strip_warps + strip_warp;
    const auto buffer = [&](int split) {
      return gemm_.split_sums + int64_t{index * tiling_.splits + split} * tiling_.warp_sum_bytes();
    };
    for_each_sum(sums, [&](float4& sum, int at) {
      __stcg(reinterpret_cast<float4*>(buffer(item.split) + at), sum);
      sum = {};
    });
    if (!warp_arrives_last(gemm_.split_arrivals + index, tiling_.splits)) return false;
#pragma unroll(kStrips* kTiles <= 4 ? 4 : 1)
    for (int split = 0; split < tiling_.splits; ++split) {
      for_each_sum(sums, [&](float4& sum, int at) {
        accumulate(sum, 1, __ldcg(reinterpret_cast<const float4*>(buffer(split) + at)));
      });
    }
    return true;
  }

  const Gemm& gemm_;
  const GemmTiling& tiling_;
  std::byte* inputs_;
  std::byte* weights_;
  std::byte* warp_sums_;
  Ring ring_;
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocks)
    gemm_kernel(const __grid_constant__ Gemm gemm, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  Block(gemm, shared).run(stamp);
}

template <bool kWgmma>
void launch_gemm(const Gemm& gemm, const Queue& queue) {
  const GemmTiling& tiling = gemm.tiling;
  dispatch<8, 16, 32, 64, 128>(std::max(tiling.tokens, 8), [&](auto tokens) {
    dispatch<1, 2, 3, 4>(tiling.warp_strips, [&](auto strips) {
      if constexpr (gemm_exists(kWgmma, tokens.value, strips.value)) {
        using Block = GemmBlock<kWgmma, tokens.value, strips.value>;
        enqueue<gemm_kernel<Block>>(queue, {dim3(tiling.blocks), Block::kThreads, tiling.shared_bytes()}, gemm);
      }
    });
  });
}

}  // namespace sluice::cuda
