#include "backends/cuda/kernels/attention.cuh"

// Joins the partial results of decode attention by their log-sum-exp.
namespace sluice::cuda {
namespace {

// A softmax-weighted sum over some ranges, for four dimensions.
struct Partial {
  float4 sum = {};
  float2 statistics = {kLowestScore, 0};

  template <int kCount>
  __device__ __forceinline__ void add(const Partial (&others)[kCount]) {
    float largest = statistics.x;
#pragma unroll
    for (const Partial& other : others) largest = fmaxf(largest, other.statistics.x);
    const float correction = fast_exp2(statistics.x - largest);
    sum = sum * correction;
    statistics = {largest, statistics.y * correction};
#pragma unroll
    for (const Partial& other : others) {
      const float weight = fast_exp2(other.statistics.x - largest);
      statistics.y += weight * other.statistics.y;
      accumulate(sum, weight, other.sum);
    }
  }
};

// A block joins some dimensions of one head of one row. Threads go along the dimensions in x, and share the ranges in
// y, loading kBatch at once.
template <int kDim, int kWays, int kBatch>
__global__ void __launch_bounds__(128)
    attention_merge_kernel(const __grid_constant__ AttentionMerge layer, uint64_t* stamp) {
  admit_successor();
  const op::Attention::Shape& shape = layer.shape;
  const int head = blockIdx.y, row = blockIdx.z, column = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  const RangeList ranges = load_struct(layer.step.range_lists + row);
  if (row >= __ldcg(&layer.step.counts->decode_rows)) return;
  const AttentionAddresses<kDim> at{layer};
  await_predecessor(stamp);
  const uint2 gates = shape.gated ? __ldcg(reinterpret_cast<const uint2*>(at.gate(row, head) + column)) : uint2{};

  Partial all;
#pragma unroll 1
  for (int first = threadIdx.y; first < ranges.count; first += kBatch * kWays) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWays >= ranges.count) continue;
      const int partial = (ranges.first + (first + i * kWays) * ranges.stride) * shape.heads + head;
      batch[i] = {__ldcg(reinterpret_cast<const float4*>(layer.partials.sums + partial * kDim + column)),
                  __ldcg(reinterpret_cast<const float2*>(layer.partials.statistics) + partial)};
    }
    all.add(batch);
  }
  if constexpr (kWays > 1) {
    __shared__ float4 sums[kWays][128 / kWays];
    __shared__ float2 statistics[kWays];
    sums[threadIdx.y][threadIdx.x] = all.sum;
    if (threadIdx.x == 0) statistics[threadIdx.y] = all.statistics;
    __syncthreads();
    if (threadIdx.y > 0) return;
    Partial others[kWays - 1];
#pragma unroll
    for (int way = 1; way < kWays; ++way) others[way - 1] = {sums[way][threadIdx.x], statistics[way]};
    all.add(others);
  }

  float4 result = all.sum * __fdividef(value_factor(layer), all.statistics.y);
  if (const float4 x = unpack_bf16(gates); shape.gated) {
    result = {result.x * sigmoid(x.x), result.y * sigmoid(x.y), result.z * sigmoid(x.z), result.w * sigmoid(x.w)};
  }
  store_four(layer.output + at.head_offset(row, head) + column, result);
}

}  // namespace

// The fewer the rows, the more ranges each has.
void launch(const AttentionMerge& layer, const Queue& queue) {
  dispatch_head_dim(layer, [&](auto dim) {
    constexpr int kDim = dim.value;
    const Grid shared{dim3(kDim / 64, layer.shape.heads, layer.rows), dim3(16, 8)};
    const Grid whole{dim3(1, layer.shape.heads, layer.rows), dim3(kDim / 4)};
    if (layer.rows <= 8) return enqueue<attention_merge_kernel<kDim, 8, 9>>(queue, shared, layer);
    if (layer.rows <= 32) return enqueue<attention_merge_kernel<kDim, 1, 10>>(queue, whole, layer);
    enqueue<attention_merge_kernel<kDim, 1, 4>>(queue, whole, layer);
  });
}

}  // namespace sluice::cuda
