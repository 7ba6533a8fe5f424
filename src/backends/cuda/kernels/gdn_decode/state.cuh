#pragma once

#include "backends/cuda/kernels/gdn.cuh"

// One head's state in the registers of a block.
namespace sluice::cuda::gdn_decode {

// The first of a lane's two values.
__device__ __forceinline__ int lane_value() { return threadIdx.x / 4 * 2; }

__device__ __forceinline__ uint32_t to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// A warp's 16 values of the state by all keys, as tiles of C. Of each 16 keys, one tile has the even ones and the next
// the odd ones, which gives a lane four neighbours.
class State {
 public:
  __device__ __forceinline__ void load(const float* state) {
#pragma unroll
    for (int i = 0; i < 16; ++i) set(i, __ldcs(reinterpret_cast<const float4*>(state) + index(i)));
  }

  // Every other value takes its keys in another order, and so from other banks.
  __device__ __forceinline__ void load_shared(const float* state, float factor) {
    const bool swaps = lane_index() / 4 % 2;
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const int i = pair / 2 * 4 + pair % 2;
      const float4* source = reinterpret_cast<const float4*>(state) + index(i);
      const float4 first = source[swaps ? 4 : 0], second = source[swaps ? 0 : 4];
      set(i, (swaps ? second : first) * factor), set(i + 2, (swaps ? first : second) * factor);
    }
  }

  __device__ __forceinline__ void store(float* state) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      __stcs(reinterpret_cast<float4*>(state) + index(i), float4{at(i, 0), at(i, 1), at(i, 2), at(i, 3)});
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < 64; ++i) tiles_[i / 4][i % 4] = 0;
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < 64; ++i) tiles_[i / 4][i % 4] *= factor;
  }

  __device__ __forceinline__ void scale_keys(const float4* factors) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 four = factors[i / 2 * 4 + lane_index() % 4];
      at(i, 0) *= four.x, at(i, 1) *= four.y, at(i, 2) *= four.z, at(i, 3) *= four.w;
    }
  }

  // Adds four updates u k^T, of which a lane gives number t. `pair(i)` is its keys i and i + 1, which are exact in
  // tf32.
  template <typename Pair>
  __device__ __forceinline__ void add(float2 u, Pair pair) {
    const uint32_t a0 = to_tf32(u.x), a1 = to_tf32(u.y);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float2 keys = pair(16 * j + lane_index() / 4 * 2);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        float(&c)[4] = tiles_[2 * j + odd];
        asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a0), "r"(a1), "r"(__float_as_uint(odd ? keys.y : keys.x)));
      }
    }
  }

  // Multiplies eight vectors by the state and by each other. A lane gives number g.
  __device__ __forceinline__ void multiply(const Bf16* vector, float (&recalled)[4], float (&products)[4]) {
    float chains[2][2][4] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint2 b = reinterpret_cast<const uint2*>(vector)[4 * j + lane_index() % 4];
      const auto pair = [&](int half, int key) { return pack_bf16(at(2 * j + half, key), at(2 * j + half, key + 1)); };
      mma(chains[0][j % 2], {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)}, b.x, b.y);
      mma(chains[1][j % 2], {b.x, 0, b.y, 0}, b.x, b.y);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      recalled[i] = chains[0][0][i] + chains[0][1][i], products[i] = chains[1][0][i] + chains[1][1][i];
  }

 private:
  // A lane's four number i is of value i % 2 and of the (i / 2)th 16 keys.
  static __device__ __forceinline__ int index(int i) {
    return (lane_value() + i % 2) * (kGdnDim / 4) + i / 2 * 4 + lane_index() % 4;
  }

  __device__ __forceinline__ float& at(int i, int key) { return tiles_[i / 2 * 2 + key % 2][i % 2 * 2 + key / 2]; }

  __device__ __forceinline__ void set(int i, float4 four) {
    at(i, 0) = four.x, at(i, 1) = four.y, at(i, 2) = four.z, at(i, 3) = four.w;
  }

  float tiles_[16][4];
};

}  // namespace sluice::cuda::gdn_decode
