#include "backends/cuda/kernels/attention.cuh"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;

// A block prepares one row.
template <int kDim, bool kPlain>
__global__ void __launch_bounds__(32 * kWarps)
    attention_prepare_kernel(const __grid_constant__ AttentionPrepare layer, uint64_t* stamp) {
  __shared__ float2 turns[kDim / 2];
  __shared__ __align__(8) float exchange[kWarps][kDim];
  const AttentionAddresses<kDim, kPlain> at{layer};
  const int warp = warp_index(), index = (layer.rows > 0 ? 0 : __ldcg(&layer.step.counts->decode_rows)) + blockIdx.x;
  if (layer.rows > 0 && index >= __ldcg(&layer.step.counts->rows)) return;
  const Row row = load_struct(layer.step.rows + index);
  const int position = position_of(layer.step, row);
  const HeadTransform<kDim, kPlain> transform(layer, turns);
  compute_turns(turns, layer, index, position);
  __syncthreads();
  await_predecessor(stamp);

  const int heads = layer.shape.heads, kv_heads = layer.shape.kv_heads,
            vectors = heads + (at.stores() ? 2 * kv_heads : 0);
  const auto source = [&](int i) { return i < heads ? at.query(index, i) : at.fresh(kKeys, index, i - heads); };
  // A warp has only one head on its way at a time, which is too little to keep memory busy.
  constexpr int kLines = kDim / 64;
  for (int line = threadIdx.x + kWarps * kLines; line < vectors * kLines; line += 32 * kWarps) {
    if (const int first = line % kLines * 64; first < at.dim()) prefetch_line(source(line / kLines) + first);
  }
  HeadVector<kDim> next;
  if (warp < vectors) next.load(source(warp), at.dim());
  for (int i = warp; i < vectors; i += kWarps) {
    HeadVector<kDim> head = next;
    if (i + kWarps < vectors) next.load(source(i + kWarps), at.dim());
    if (i < heads) {
      transform.query(head, position, exchange[warp]);
      head.store(layer.queries + at.padded_offset(index, i));
    } else {
      const CachePart part = i < heads + kv_heads ? kKeys : kValues;
      transform.for_cache(part, head, exchange[warp]);
      head.cache(layer, part, at.cached(part, row.slot, position, (i - heads) % kv_heads));
    }
  }
}

}  // namespace

void launch(const AttentionPrepare& layer, const Queue& queue) {
  const Grid grid{dim3(layer.rows > 0 ? layer.rows : queue.counts.rows - queue.counts.decode_rows), 32 * kWarps};
  dispatch_head_dim<kWideDim>(layer, [&](auto dim) {
    dispatch<false, true>(layer.plain(), [&](auto plain) {
      enqueue<attention_prepare_kernel<dim.value, plain.value>>(queue, grid, layer);
    });
  });
}

}  // namespace sluice::cuda
