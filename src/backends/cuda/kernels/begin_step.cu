#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/primitives.cuh"

// What the host sends for a step. Kernels read it straight from pinned memory, since a copy between two launches
// would leave the GPU idle for longer than it takes.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void begin_step_kernel(const BeginStep begin, const uint4* inbox, uint64_t* stamp) {
  await_predecessor(stamp);
  const int first = blockIdx.x * kThreads + threadIdx.x, stride = gridDim.x * kThreads;
  for (int i = first; i < begin.step_bytes / 16; i += stride)
    reinterpret_cast<uint4*>(begin.step)[i] = __ldcv(inbox + i);
  for (int64_t i = first; i < begin.square_count; i += stride) begin.squares[i] = 0;
}

__global__ void patch_kernel(const Patch* patches, int count) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= count) return;
  const Patch patch = patches[i];
  *patch.address = patch.value;
}

}  // namespace

void launch(const BeginStep& begin, const Queue& queue) {
  Queue after_previous_step = queue;
  after_previous_step.overlap = false;
  const int64_t work = std::max<int64_t>(begin.step_bytes / 16, begin.square_count / 4);
  enqueue<begin_step_kernel>(after_previous_step, {dim3(std::min<int64_t>(ceil_div(work, kThreads), 128)), kThreads},
                             begin, reinterpret_cast<const uint4*>(queue.inbox));
}

void apply_patches(const Patch* patches, int count, cudaStream_t stream) {
  patch_kernel<<<ceil_div(count, kThreads), kThreads, 0, stream>>>(patches, count);
  check(cudaGetLastError(), "updating slots");
}

int compiled_architecture() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, patch_kernel) == cudaSuccess ? attributes.ptxVersion : 0;
}

}  // namespace sluice::cuda
