#include "backends/cuda/kernels/offload.h"
#include "backends/cuda/kernels/row_writer.cuh"

namespace sluice::cuda {
namespace {

constexpr int kHandOverThreads = 512;

// A block sends a row, and the last to finish calls the host.
__global__ void __launch_bounds__(kHandOverThreads)
    hand_over_kernel(const __grid_constant__ HandOver job, uint64_t* stamp) {
  await_predecessor(stamp);
  const int rows = __ldcg(&job.step.counts->rows);
  const int64_t row = blockIdx.x;
  if (row >= rows) return;
  for (int column = 4 * threadIdx.x; column < job.width; column += 4 * kHandOverThreads) {
    *reinterpret_cast<float4*>(job.desk.x + row * job.width + column) = load_four(job.input + row * job.width + column);
  }
  for (int expert = threadIdx.x; expert < job.experts; expert += kHandOverThreads) {
    job.desk.scores[row * job.experts + expert] = __ldcg(job.scores + row * job.scores_stride + expert);
  }
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x > 0 || (rows > 1 && atomicInc(job.arrivals, rows - 1) != rows - 1)) return;
  if (rows > 1) __threadfence_system();
  *reinterpret_cast<volatile uint64_t*>(&job.desk.signals->request) = uint64_t(job.mixture) << 32 | rows;
}

// One thread, since every look crosses the bus.
__global__ void await_host_kernel(HostSignals* signals, uint64_t* stamp) {
  await_predecessor(stamp);
  volatile int& answered = signals->answered;
  while (answered == 0) {
  }
  answered = 0;
  __threadfence_system();
}

__global__ void __launch_bounds__(kRowThreads) take_back_kernel(const __grid_constant__ TakeBack job, uint64_t* stamp) {
  await_predecessor(stamp);
  const RowWriter writer(job.step, job.width, job.norm);
  float4 sum = {};
  if (writer.live()) sum = __ldcv(reinterpret_cast<const float4*>(job.desk.y + writer.offset()));
  if (writer.live() && job.residual) accumulate(sum, 1.0F, load_four(job.residual + writer.offset()));
  writer.write(job.output, sum);
}

// A copy takes no part in the overlap of launches, so this stands on each side of one.
__global__ void fence_kernel(uint64_t* stamp) { await_predecessor(stamp); }

// For a launch's second kernel, whose time the next launch overwrites.
Queue second_of(Queue queue, bool overlap) {
  queue.overlap &= overlap;
  ++queue.stamp;
  return queue;
}

}  // namespace

void launch(const HandOver& job, const Queue& queue) {
  enqueue<hand_over_kernel>(queue, {dim3(job.rows), kHandOverThreads}, job);
}

void launch(const TakeBack& job, const Queue& queue) {
  enqueue<await_host_kernel>(queue, {1, 1}, job.desk.signals);
  enqueue<take_back_kernel>(second_of(queue, true), row_grid(job.rows, job.width), job);
}

void launch(const FetchExperts& job, const Queue& queue) {
  enqueue<fence_kernel>(queue, {1, 1});
  check(cudaMemcpyAsync(job.target, job.source, job.bytes, cudaMemcpyDefault, queue.stream), "fetching experts");
  enqueue<fence_kernel>(second_of(queue, false), {1, 1});
}

}  // namespace sluice::cuda
