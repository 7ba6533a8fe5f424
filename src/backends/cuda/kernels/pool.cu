#include "backends/cuda/kernels/fours.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/rows.h"

// A block averages 128 columns of one vector after another. Its warps take the rows in turn.
namespace sluice::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMostBlocks = 1024;  // along the vectors

__global__ void __launch_bounds__(32 * kWarps) pool_kernel(const __grid_constant__ Pool pool, uint64_t* stamp) {
  __shared__ float4 of_warps[kWarps][32];
  const int column = 4 * (32 * blockIdx.y + lane_index()), warp = warp_index();
  const int count = __ldcg(&pool.step.counts->pools);
  await_predecessor(stamp);
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    const PoolTask task = load_struct(pool.step.pools + index);
    float4 sum = {};
#pragma unroll 4
    for (int row = warp; row < task.rows && column < pool.width; row += kWarps)
      sum = sum +
            load_four(pool.source.data, int64_t{task.first_row + row} * pool.source.stride + column, pool.source.wide);
    of_warps[warp][lane_index()] = sum;
    __syncthreads();
    if (const int own = 128 * blockIdx.y + threadIdx.x; own < pool.width) {
      float total = 0;
#pragma unroll
      for (const auto& part : of_warps) total += reinterpret_cast<const float*>(part)[threadIdx.x];
      task.vector[pool.first + own] = total / task.rows;
    }
    __syncthreads();
  }
  record_time(stamp + 1);
}

}  // namespace

void launch(const Pool& pool, const Queue& queue) {
  enqueue<pool_kernel>(queue, {dim3(std::min(pool.rows, kMostBlocks), ceil_div(pool.width, 128)), 32 * kWarps}, pool);
}

}  // namespace sluice::cuda
