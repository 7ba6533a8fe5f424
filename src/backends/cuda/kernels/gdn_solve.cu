#include <cuda_fp16.h>

#include "backends/cuda/kernels/gdn_channel_decays.cuh"

// A block takes one chunk of one key head: it convolves and normalises q and k, multiplies them once, and makes the
// ChunkMixers of each value head that reads them. A warp has 16 rows.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlock = 16;
constexpr int kBlockStride = kBlock + 4;

struct ChunkGates {
  float log2_decays[kChunkRows];  // summed from the chunk's start
  float betas[kChunkRows];
};

// Takes the place of the ChunkKeys once they are multiplied.
struct Scratch {
  // The triangle, with the inverses of its diagonal blocks in their place. No entry exceeds about 1, so it is f16,
  // which has three bits more. Heads alternate.
  std::byte triangles[2][kChunkPanelBytes];
  std::byte outgoing[kChunkPanelBytes];
  float diagonals[4][kBlock][kBlockStride];
};

static_assert(sizeof(Scratch) <= sizeof(ChunkKeys));

using Rows = float[8][4];  // a warp's 16 by 64

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// c += a * panel[block `row`][block `column`]^T, in f16
__device__ __forceinline__ void multiply_block(float (*c)[4], const Fragment& a, uint32_t panel, int row, int column) {
  const int lane = lane_index();
  Fragment b;
  load_matrices(b, panel + panel_offset(kBlock * row + lane / 16 * 8 + lane % 8, 2 * column + lane / 8 % 2));
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * n]), "r"(b[2 * n + 1]));
  }
}

__device__ __forceinline__ void to_f16_fragment(Fragment& a, const float (*c)[4], float sign) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = pack_f16(sign * c[i / 2][i % 2 * 2], sign * c[i / 2][i % 2 * 2 + 1]);
}

template <bool kPerChannel>
class Solver {
 public:
  __device__ __forceinline__ Solver(const GdnPrefill& layer, std::byte* shared)
      : layer_(layer),
        chunk_(load_struct(layer.step.chunks + blockIdx.y)),
        heads_(kPerChannel ? 1 : layer.shape.value_heads / layer.shape.key_heads),
        shared_(shared),
        warp_(warp_index()) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    convolve(stamp);
    __syncthreads();
    Rows kk = {}, qk = {};
    const uint32_t queries = shared_address(shared_), keys = queries + offsetof(ChunkKeys, keys);
    if (kPerChannel) {
      channel_decays().multiply(kk, qk, queries, warp_);
    } else {
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const int panel = step / 4 * kChunkPanelBytes;
        WarpCore::multiply_panels(kk, keys + panel, keys + panel, step % 4);
        WarpCore::multiply_panels(qk, queries + panel, keys + panel, step % 4);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int head = 0; head < heads_; ++head) mix(head, kk, qk);
  }

 private:
  __device__ __forceinline__ GdnHead at(int head) const {
    return {layer_, static_cast<int>(blockIdx.x) * heads_ + head};
  }
  __device__ __forceinline__ Scratch& scratch() const { return *reinterpret_cast<Scratch*>(shared_); }
  __device__ __forceinline__ ChunkGates& gates(int head) const {
    return reinterpret_cast<ChunkGates*>(shared_ + sizeof(ChunkKeys))[head];
  }
  __device__ __forceinline__ ChannelDecays& channel_decays() const {
    return reinterpret_cast<ChannelDecays&>(gates(1));
  }
  __device__ __forceinline__ ChunkMixers& mixers(int head) const {
    return reinterpret_cast<ChunkMixers*>(layer_.mixers)[at(head).of(blockIdx.y)];
  }

  // Of element `e` of a tile of Rows.
  __device__ __forceinline__ int row_of(int e) const { return kBlock * warp_ + lane_index() / 4 + e / 2 * 8; }
  __device__ __forceinline__ int pair_offset(int tile, int e) const {
    return panel_offset(row_of(e), tile) + lane_index() % 4 * 4;
  }

  // Half of a warp takes q, and half k.
  __device__ __forceinline__ void convolve(uint64_t* stamp) {
    const int part = lane_index() / 16, piece = lane_index() % 16;
    using Conv = Convolution<kBlock, 4>;
    const Conv conv(layer_, at(0).channel(part) + 8 * piece);
    await_predecessor(stamp);
    Conv::Inputs inputs;
    conv.load(inputs, chunk_, kBlock * warp_);
    if constexpr (kPerChannel) {
      sum_channel_decays();
    } else {
      for (int head = warp_; head < heads_; head += 4) sum_decays(head);
    }

    std::byte* stored = layer_.keys + (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * gdn_chunk_key_bytes(kPerChannel);
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      float x[8], squares = 0;
      conv.apply(x, inputs, i);
#pragma unroll
      for (const float value : x) squares += value * value;
      const float scale = fast_rsqrt(lanes_sum<1, 16>(squares) + kGdnNormEps) * (part == kQuery ? kGdnQueryScale : 1);
      const uint4 packed{pack_bf16(x[0] * scale, x[1] * scale), pack_bf16(x[2] * scale, x[3] * scale),
                         pack_bf16(x[4] * scale, x[5] * scale), pack_bf16(x[6] * scale, x[7] * scale)};
      const int offset =
          lane_index() / 8 * kChunkPanelBytes + panel_offset(i, piece % 8) + warp_ * kBlock * kPanelRowBytes;
      *reinterpret_cast<uint4*>(shared_ + offset) = packed;
      uint4* place = reinterpret_cast<uint4*>(stored + offset);
      if constexpr (kPerChannel) {
        const ChannelDecays& decays = channel_decays();
        *place = decays.decayed<false>(x, scale, kBlock * warp_ + i, 8 * piece);
        if (part == kKey)
          place[2 * kChunkPanelBytes / 16] = decays.decayed<true>(x, scale, kBlock * warp_ + i, 8 * piece);
      } else {
        *place = packed;
      }
    }
  }

  // The products will have their decays, which leaves the head none.
  __device__ __forceinline__ void sum_channel_decays() const {
    if (const int row = threadIdx.x; row < kChunkRows) {
      gates(0).betas[row] = row < chunk_.rows ? at(0).load_beta(chunk_.first_row + row) : 0;
      gates(0).log2_decays[row] = 0;
    }
    mixers(0).decays[threadIdx.x] = channel_decays().fill(at(0), chunk_);
    __syncthreads();
  }

  // Rows past the chunk's end neither decay nor update the state.
  __device__ __forceinline__ void sum_decays(int head) const {
    const int first = 2 * lane_index(), number = at(head).head;
    float decays[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool live = first + i < chunk_.rows;
      const float2 raw = at(head).load_gates(chunk_.first_row + (live ? first + i : 0));
      decays[i] =
          live ? kLog2E * log_decay(raw.y, __ldg(layer_.dt_bias + number), __ldg(layer_.decay_rate + number)) : 0;
      gates(head).betas[first + i] = live ? sigmoid(raw.x) : 0;
    }
    float sum = decays[0] + decays[1];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += earlier;
    }
    const float last = __shfl_sync(kAllLanes, sum, 31), earlier = __shfl_up_sync(kAllLanes, sum, 1);
    const float sums[2]{(lane_index() > 0 ? earlier : 0) + decays[0], sum};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      gates(head).log2_decays[first + i] = sums[i];
      mixers(head).decays[first + i] = fast_exp2(sums[i]);
      mixers(head).decays[kChunkRows + first + i] = fast_exp2(last - sums[i]);
    }
  }

  __device__ __forceinline__ void mix(int head, const Rows& kk, const Rows& qk) const {
    const ChunkGates& gate = gates(head);
    std::byte* triangle = scratch().triangles[head % 2];
    const float betas[2]{gate.betas[row_of(0)], gate.betas[row_of(2)]};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int tile = i / 2, e = i % 2 * 2, row = row_of(e), column = 8 * tile + lane_index() % 4 * 2;
      uint32_t attention = 0;
      if (tile / 2 <= warp_) {
        const float own = gate.log2_decays[row];
        const float even = column <= row ? fast_exp2(own - gate.log2_decays[column]) : 0;
        const float odd = column < row ? fast_exp2(own - gate.log2_decays[column + 1]) : 0;
        attention = pack_bf16(qk[tile][e] * even, qk[tile][e + 1] * odd);
        const float2 lower{kk[tile][e] * even * betas[e / 2], kk[tile][e + 1] * odd * betas[e / 2]};
        if (tile / 2 == warp_) {
          *reinterpret_cast<float2*>(&scratch().diagonals[warp_][row % kBlock][column % kBlock]) = lower;
        } else {
          *reinterpret_cast<uint32_t*>(triangle + pair_offset(tile, e)) = pack_f16(lower.x, lower.y);
        }
      }
      *reinterpret_cast<uint32_t*>(scratch().outgoing + pair_offset(tile, e)) = attention;
    }
    send_rows(mixers(head).attention);
    invert_diagonal(triangle);
    __syncthreads();

    Rows inverse = {};
    invert_rest(inverse, shared_address(triangle));
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int tile = i / 2, e = i % 2 * 2;
      *reinterpret_cast<uint32_t*>(scratch().outgoing + pair_offset(tile, e)) =
          pack_bf16(inverse[tile][e] * betas[e / 2], inverse[tile][e + 1] * betas[e / 2]);
    }
    send_rows(mixers(head).solver);
  }

  // The warp's rows of Scratch::outgoing, in whole lines.
  __device__ __forceinline__ void send_rows(std::byte* panel) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int piece = 128 * warp_ + 32 * i + lane_index();
      reinterpret_cast<uint4*>(panel)[piece] = reinterpret_cast<const uint4*>(scratch().outgoing)[piece];
    }
    __syncwarp();
  }

  // Forward substitution, a lane for each column.
  __device__ __forceinline__ void invert_diagonal(std::byte* triangle) const {
    const int own = lane_index() % kBlock;
    float column[kBlock];
#pragma unroll
    for (int row = 0; row < kBlock; ++row) {
      column[row] = row == own;
#pragma unroll
      for (int j = 0; j < row; ++j) column[row] -= scratch().diagonals[warp_][row][j] * column[j];
      const int offset = panel_offset(kBlock * warp_ + row, 2 * warp_ + own / 8) + own % 8 * 2;
      if (lane_index() < kBlock) *reinterpret_cast<__half*>(triangle + offset) = __float2half_rn(column[row]);
    }
  }

  // The same by blocks, for the warp's block column j of the inverse X, transposed so that each result is the next A:
  // X_ij^T = -(the sum over j <= k < i of X_kj^T A_ik^T) X_ii^T.
  __device__ __forceinline__ void invert_rest(Rows& inverse, uint32_t triangle) const {
    constexpr uint32_t kOne = 0x3C00;
    const int g = lane_index() / 4;
    const uint32_t ones = g / 2 == lane_index() % 4 ? kOne << 16 * (g % 2) : 0;
    Fragment negated[3];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < warp_) continue;
      Fragment factor{ones, 0, 0, ones};
      if (i > warp_) {
        float sum[2][4] = {};
#pragma unroll
        for (int k = 0; k < i; ++k) {
          if (k >= warp_) multiply_block(sum, negated[k], triangle, i, k);
        }
        to_f16_fragment(factor, sum, 1);
      }
      multiply_block(inverse + 2 * i, factor, triangle, i, i);
      if (i < 3) to_f16_fragment(negated[i], inverse + 2 * i, -1);
    }
  }

  const GdnPrefill& layer_;
  RowSpan chunk_;
  int heads_;  // value heads of this key head
  std::byte* shared_;
  int warp_;
};

template <bool kPerChannel>
__global__ void __launch_bounds__(kThreads, 3) solve_kernel(const __grid_constant__ GdnPrefill layer, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  Solver<kPerChannel>(layer, shared).run(stamp);
}

}  // namespace

void launch_gdn_solve(const GdnPrefill& layer, const Queue& queue) {
  const int bytes = sizeof(ChunkKeys) + layer.shape.value_heads / layer.shape.key_heads * sizeof(ChunkGates);
  Grid grid{dim3(layer.shape.key_heads, queue.counts.chunks), kThreads, bytes};
  if (!layer.channel_gates) return enqueue<solve_kernel<false>>(queue, grid, layer);
  grid.shared_bytes += sizeof(ChannelDecays);
  enqueue<solve_kernel<true>>(queue, grid, layer);
}

}  // namespace sluice::cuda
