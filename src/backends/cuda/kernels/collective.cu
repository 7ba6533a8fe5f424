#include "backends/cuda/kernels/collective.h"
#include "backends/cuda/kernels/row_writer.cuh"

namespace sluice::cuda {
namespace {

constexpr int kCopyThreads = 256;

Queue without_overlap(Queue queue) {
  queue.overlap = false;
  return queue;
}

__global__ void __launch_bounds__(kRowThreads)
    exchanged_kernel(const __grid_constant__ Exchange exchange, uint64_t* stamp) {
  await_predecessor(stamp);
  const RowWriter writer(exchange.step, exchange.width, exchange.norm);
  float4 x = {};
  if (writer.live()) x = load_four(exchange.exchanged + writer.offset());
  if (writer.live() && exchange.residual) accumulate(x, 1.0F, load_four(exchange.residual + writer.offset()));
  writer.write(exchange.output, x);
}

__global__ void __launch_bounds__(kCopyThreads)
    join_logits_kernel(const __grid_constant__ GatherLogits gather, uint64_t* stamp) {
  await_predecessor(stamp);
  const int64_t readout = blockIdx.x;
  const int byte = (blockIdx.y * kCopyThreads + threadIdx.x) * sizeof(uint4);
  if (byte >= gather.row_bytes) return;
  const std::byte* share = gather.shares + (byte / gather.share_bytes * gather.readouts + readout) * gather.share_bytes;
  *reinterpret_cast<uint4*>(gather.logits + readout * gather.row_bytes + byte) =
      __ldcg(reinterpret_cast<const uint4*>(share + byte % gather.share_bytes));
}

}  // namespace

void launch(const Exchange& exchange, const Queue& queue) {
  // A graph serves every step of its bucket.
  const int rows = queue.counts.prefills > 0 ? std::min(exchange.rows, queue.counts.rows) : exchange.rows;
  const int64_t count = int64_t{rows} * exchange.width;
  if (exchange.root < 0) {
    exchange.group->sum(exchange.exchanged, exchange.exchanged, count, DType::bf16, queue.stream);
  } else {
    exchange.group->broadcast(exchange.exchanged, count * sizeof(Bf16), exchange.root, queue.stream);
  }
  enqueue<exchanged_kernel>(without_overlap(queue), row_grid(rows, exchange.width), exchange);
}

void launch(const GatherLogits& gather, const Queue& queue) {
  gather.group->gather(gather.shares, int64_t{gather.readouts} * gather.share_bytes, queue.stream);
  const dim3 blocks(gather.readouts, ceil_div<int>(gather.row_bytes, kCopyThreads * sizeof(uint4)));
  enqueue<join_logits_kernel>(without_overlap(queue), {blocks, kCopyThreads}, gather);
}

}  // namespace sluice::cuda
