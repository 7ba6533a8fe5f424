#include "backends/cuda/kernels/attention.cuh"

// Extends the drafter's cache. A block takes one row.
namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;

template <int kDim>
__global__ void __launch_bounds__(32 * kWarps)
    attention_store_kernel(const __grid_constant__ AttentionStore layer, uint64_t* stamp) {
  __shared__ float2 turns[kDim / 2];
  __shared__ __align__(8) float exchange[kWarps][kDim];
  if (blockIdx.x >= __ldcg(&layer.step.counts->rows)) return;
  const AttentionAddresses<kDim> at{layer};
  const Row row = load_struct(layer.step.rows + blockIdx.x);
  const int position = position_of(layer.step, row), kv_heads = layer.shape.kv_heads;
  const HeadTransform<kDim, false> transform(layer, turns);
  compute_turns(turns, layer, blockIdx.x, position);
  __syncthreads();
  await_predecessor(stamp);

  for (int i = warp_index(); i < 2 * kv_heads; i += kWarps) {
    const CachePart part = i < kv_heads ? kKeys : kValues;
    HeadVector<kDim> head;
    head.load(layer.kv + (int64_t{blockIdx.x} * 2 * kv_heads + i) * at.dim(), at.dim());
    transform.for_cache(part, head, exchange[warp_index()]);
    head.cache(layer, part, at.cached(part, row.slot, position, i % kv_heads));
  }
  record_time(stamp + 1);
}

}  // namespace

void launch(const AttentionStore& layer, const Queue& queue) {
  dispatch_head_dim<kWideDim>(layer, [&](auto dim) {
    enqueue<attention_store_kernel<dim.value>>(queue, {dim3(layer.rows), 32 * kWarps}, layer);
  });
}

}  // namespace sluice::cuda
