#pragma once

#include "backends/cuda/kernels/gdn_chunks.cuh"

namespace sluice::cuda {

// G of a chunk whose key channels each decay at their own rate, in base 2, and the products that it weighs.
//
// exp(G_t - G_j) is now inside the sum over the channels, so it must be split between the two factors of a product.
// Split at any row m with j <= m <= t, neither part exceeds 1, however strong the decay. One m serves all pairs that
// lie in the two halves of an aligned block of rows, so the triangle takes one masked product for each size of block.
class ChannelDecays {
 public:
  using Tiles = float[2][4];  // 16 by 16

  // By kGdnDim threads. Rows past the chunk's end do not decay. Returns the whole chunk's decay.
  __device__ __forceinline__ float fill(const GdnHead& at, const RowSpan& chunk) {
    constexpr int kBatch = 16;
    const GdnLayer& layer = at.layer;
    const float bias = __ldg(layer.dt_bias + at.head * kGdnDim + threadIdx.x), rate = __ldg(layer.decay_rate + at.head);
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < kChunkRows; first += kBatch) {
      float gates[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        gates[i] = load(at.channel_gates(chunk.first_row + min(first + i, chunk.rows - 1)) + threadIdx.x);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < chunk.rows) sum += kLog2E * log_decay(gates[i], bias, rate);
        sums_[first + i][threadIdx.x] = sum;
      }
    }
    return fast_exp2(sum);
  }

  // Eight channels of a row, decayed from the chunk's start or to its end.
  template <bool kToEnd>
  __device__ __forceinline__ uint4 decayed(const float (&x)[8], float scale, int row, int channel) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 own = at(row, channel + 2 * i);
      const float2 decay = between(own, kToEnd ? at(kChunkRows - 1, channel + 2 * i) : float2{});
      pairs[i] = pack_bf16(x[2 * i] * scale * decay.x, x[2 * i + 1] * scale * decay.y);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // The warp's rows of D * K K^T and D * Q K^T, from the undecayed ChunkKeys at `panels`. Both start as zeros.
  __device__ __forceinline__ void multiply(float (&kk)[8][4], float (&qk)[8][4], uint32_t panels, int warp) const {
    Tiles own_kk = {}, own_qk = {};
#pragma unroll 1
    for (int half = 0; half < 16; half = max(2 * half, 1)) {  // 0 stands for the diagonal
      Tiles all_kk = {}, all_qk = {};
      multiply_block<true>(all_kk, all_qk, panels, warp, warp,
                           [&](int row) { return half == 0 ? row : (row & -2 * half) + half - 1; });
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int differing = (lane_index() / 4 + i / 2 % 2 * 8) ^ (i / 4 * 8 + lane_index() % 4 * 2 + i % 2);
        if (differing < half) continue;
        own_kk[i / 4][i % 4] = all_kk[i / 4][i % 4], own_qk[i / 4][i % 4] = all_qk[i / 4][i % 4];
      }
    }
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      if (block < 3 && block < warp)
        multiply_block<false>(kk + 2 * block, qk + 2 * block, panels, warp, block, [&](int) { return 16 * warp - 1; });
      if (block != warp) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        kk[2 * block + i / 4][i % 4] = own_kk[i / 4][i % 4], qk[2 * block + i / 4][i % 4] = own_qk[i / 4][i % 4];
    }
  }

 private:
  __device__ __forceinline__ float2 at(int row, int channel) const {
    return *reinterpret_cast<const float2*>(&sums_[row][channel]);
  }

  static __device__ __forceinline__ float2 between(float2 a, float2 b) {
    return {fast_exp2(-fabsf(a.x - b.x)), fast_exp2(-fabsf(a.y - b.y))};
  }

  // The 16 queries and keys of one block by the keys of an `other`, each decayed to or from row `split(row)`.
  template <bool kSame, typename Split>
  __device__ __forceinline__ void multiply_block(float (*kk)[4], float (*qk)[4], uint32_t panels, int block, int other,
                                                 Split split) const {
#pragma unroll 2
    for (int step = 0; step < kGdnDim / 16; ++step) {
      const auto load_decayed = [&](Fragment& fragment, int offset, int which) {
        load_fragment(fragment, panels + offset + step / 4 * kChunkPanelBytes, 16 * which, step % 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = 16 * which + lane_index() / 4 + i % 2 * 8;
          const int channel = 16 * step + lane_index() % 4 * 2 + i / 2 * 8;
          const float2 x = unpack_bf16(fragment[i]), decay = between(at(row, channel), at(split(row), channel));
          fragment[i] = pack_bf16(x.x * decay.x, x.y * decay.y);
        }
      };
      Fragment q, k, others;
      load_decayed(q, offsetof(ChunkKeys, queries), block);
      load_decayed(k, offsetof(ChunkKeys, keys), block);
      if constexpr (!kSame) load_decayed(others, offsetof(ChunkKeys, keys), other);
      const Fragment& b = kSame ? k : others;
#pragma unroll
      for (int n = 0; n < 2; ++n) mma(kk[n], k, b[n], b[n + 2]), mma(qk[n], q, b[n], b[n + 2]);
    }
  }

  alignas(16) float sums_[kChunkRows][kGdnDim + 8];
};

}  // namespace sluice::cuda
