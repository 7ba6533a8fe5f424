#include "backends/cuda/kernels/begin_step.h"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/launch.h"
#include "backends/cuda/kernels/primitives.cuh"

// What the host sends for a step. Kernels read it straight from pinned memory, since a copy between two launches
// would leave the GPU idle for longer than it takes.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// By one warp. Sampling takes back the rows that it rejects.
__device__ void start_run(const BeginStep& begin, const RunStart& start) {
  const int lane = lane_index();
  const int slot = start.slot, rows = start.rows;
  if (rows == 0) return;
  const Cursor cursor = load_struct(begin.cursors + slot);
  // The bound keeps the log in its place even if the slot was admitted with the wrong state.
  const int position = cursor.position, folded = min(max(cursor.folded, position - begin.log_entries), position);

  const Token first = start.token == kLastSampled ? cursor.last_sampled : start.token;
  const unsigned index = position + lane - start.guess_position;
  const Token guess = index < kMaxGuess ? start.guess[index] : kDraft;
  const bool on_track = __shfl_sync(kAllLanes, guess, 0) == first;
  Run& run = begin.runs[slot];
  if (lane < kMaxRunRows) run.tokens[lane] = lane == 0 ? first : on_track ? guess : kDraft;
  if (lane > 0) return;
  run.position = position, run.folded = folded, run.kept = rows, run.sampled = 0;
  const int decoded = gdn_folds(position - folded, rows, begin.log_entries) ? position : folded;
  begin.cursors[slot] = {position + rows, start.decodes ? decoded : position + rows, cursor.last_sampled};
}

// The last blocks start the runs, so that no thread waits for the host's memory twice.
__global__ void begin_step_kernel(const BeginStep begin, const uint4* inbox, int copying_blocks, uint64_t* stamp) {
  await_predecessor(stamp);
  const int first = blockIdx.x * kThreads + threadIdx.x, stride = copying_blocks * kThreads;
  if (first >= stride) {
    constexpr int kWords = sizeof(RunStart) / 16;
    __shared__ RunStart starts[kWarps];
    const int skipped = (blockIdx.x - copying_blocks) * kWarps, count = min(begin.sequences - skipped, kWarps);
    if (threadIdx.x < count * kWords)
      reinterpret_cast<uint4*>(starts)[threadIdx.x] =
          __ldcv(inbox + begin.step_bytes / 16 + skipped * kWords + threadIdx.x);
    __syncthreads();
    if (warp_index() < count) start_run(begin, starts[warp_index()]);
    return;
  }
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
  const int copying_blocks = static_cast<int>(std::min<int64_t>(ceil_div(work, kThreads), 128));
  enqueue<begin_step_kernel>(after_previous_step, {dim3(copying_blocks + ceil_div(begin.sequences, kWarps)), kThreads},
                             begin, reinterpret_cast<const uint4*>(queue.inbox), copying_blocks);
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
