#include "backends/cuda/kernels/attention.cuh"

// Joins the partial results of decode attention by their log-sum-exp.
namespace sluice::cuda {
namespace {

using Partial = PartialSum<float4>;

constexpr int kThreads = 128;
constexpr int kBatch = 5;  // ranges that a thread loads at once

// A block joins some dimensions of one head of one row. Threads go along the dimensions in x, and share the ranges in
// y.
template <int kDim, int kWays>
__global__ void __maxnreg__(64) attention_merge_kernel(const __grid_constant__ AttentionMerge layer, uint64_t* stamp) {
  admit_successor();
  const AttentionAddresses<kDim> at{layer};
  const int head = blockIdx.y, row = blockIdx.z, column = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  const RangeList ranges = load_struct(layer.step.range_lists + row);
  if (row >= __ldcg(&layer.step.counts->decode_rows)) return;
  int partial = (ranges.first + threadIdx.y * ranges.stride) * layer.shape.heads + head;
  const int stride = kWays * ranges.stride * layer.shape.heads;
  if (layer.sinks) prefetch_line(layer.sinks + head);
  await_predecessor(stamp);
  const bool within = column < at.dim();
  const uint2 gates =
      layer.shape.gated && within ? __ldcg(reinterpret_cast<const uint2*>(at.gate(row, head) + column)) : uint2{};

  Partial all = Partial::none();
#pragma unroll 1
  for (int first = threadIdx.y; first < ranges.count; first += kBatch * kWays) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, partial += stride) {
      batch[i] = Partial::none();
      if (first + i * kWays >= ranges.count) continue;
      batch[i] = {__ldcg(reinterpret_cast<const float4*>(layer.partials.sums + (partial * kDim + column))),
                  __ldcg(reinterpret_cast<const float2*>(layer.partials.statistics) + partial)};
    }
    all.join<kBatch>([&](int i) { return batch[i]; });
  }
  if constexpr (kWays > 1) {
    __shared__ Partial of_ways[kThreads];
    of_ways[threadIdx.y * blockDim.x + threadIdx.x] = all;
    __syncthreads();
    if (threadIdx.y > 0) return;
    all.join<kWays - 1>([&](int i) { return of_ways[(i + 1) * blockDim.x + threadIdx.x]; });
  }

  float4 result = all.sums * output_factor(layer, head, all.statistics);
  if (const float4 x = unpack_bf16(gates); layer.shape.gated) {
    result = {result.x * sigmoid(x.x), result.y * sigmoid(x.y), result.z * sigmoid(x.z), result.w * sigmoid(x.w)};
  }
  if (within) store_four(at.output(row, head) + column, result);
}

}  // namespace

void launch(const AttentionMerge& layer, const Queue& queue) {
  int ways = 1;
  while (ways < 8 && ways * kBatch < layer.usual_ranges) ways *= 2;
  dispatch_head_dim<kWideDim>(layer, [&](auto dim) {
    dispatch<1, 2, 4, 8>(ways, [&](auto ways) {
      const int along = std::min(dim.value / 4, kThreads / ways.value);
      enqueue<attention_merge_kernel<dim.value, ways.value>>(
          queue, {dim3(dim.value / 4 / along, layer.shape.heads, layer.rows), dim3(along, ways.value)}, layer);
    });
  });
}

}  // namespace sluice::cuda
