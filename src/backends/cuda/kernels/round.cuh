#pragma once

#include "backends/cuda/kernels/codecs.cuh"
#include "backends/cuda/kernels/launch.cuh"

namespace sluice::cuda {

// A row of bf16 in the registers of blockDim.x threads, which hold it while its largest magnitude is found.
struct RowToRound {
  static constexpr int kEights = 4;  // of columns, for each thread

  static Grid grid(int rows, int width) {
    const int threads = round_up(ceil_div(width, 8 * kEights), 32), of_block = std::max(256 / threads, 1);
    return {dim3(ceil_div(rows, of_block)), dim3(threads, of_block)};
  }

  static __device__ __forceinline__ int row() { return blockIdx.x * blockDim.y + threadIdx.y; }
  static __device__ __forceinline__ int column(int i) { return 8 * (i * blockDim.x + threadIdx.x); }

  __device__ __forceinline__ void load(const Bf16* rows, int width) {
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      if (column(i) < width)
        eights[i] = __ldcg(reinterpret_cast<const uint4*>(rows + int64_t{row()} * width + column(i)));
    }
  }

  // The whole block must call it.
  __device__ __forceinline__ void round(const RoundInputs& job) const {
    constexpr float kLargestFp8 = 448;
    const float scale = fmaxf(largest(), 0x1p-100F) / kLargestFp8, inverse = 1 / scale;
    if (row() >= job.rows) return;
    if (threadIdx.x == 0) job.scales[row()] = scale;
    const auto word = [&](uint32_t low_pair, uint32_t high_pair) {
      const float2 low = unpack_bf16(low_pair), high = unpack_bf16(high_pair);
      return pack_fp8(float4{high.x, low.x, high.y, low.y} * inverse);
    };
    // A word joins pairs that lie eight columns apart, so neighbouring lanes swap halves.
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      const uint4 own = eights[i];
      const uint2 other{__shfl_xor_sync(kAllLanes, odd ? own.x : own.z, 1),
                        __shfl_xor_sync(kAllLanes, odd ? own.y : own.w, 1)};
      const uint2 low = odd ? other : uint2{own.x, own.y}, high = odd ? uint2{own.z, own.w} : other;
      if (column(i) < job.width)
        *reinterpret_cast<uint2*>(job.output + int64_t{row()} * job.width + column(i)) = {word(low.x, high.x),
                                                                                          word(low.y, high.y)};
    }
  }

  uint4 eights[kEights] = {};

 private:
  __device__ __forceinline__ float largest() const {
    __shared__ float of_warps[32];
    __nv_bfloat162 pair = as_pair(0);
#pragma unroll
    for (const uint4& eight : eights) {
#pragma unroll
      for (const uint32_t two : {eight.x, eight.y, eight.z, eight.w}) pair = __hmax2(pair, __habs2(as_pair(two)));
    }
    const int warps = blockDim.x / 32;
    const float of_warp = lanes_max(fmaxf(__low2float(pair), __high2float(pair)));
    if (lane_index() == 0) of_warps[threadIdx.y * warps + threadIdx.x / 32] = of_warp;
    __syncthreads();
    return lanes_max(lane_index() < warps ? of_warps[threadIdx.y * warps + lane_index()] : 0);
  }
};

}  // namespace sluice::cuda
