#include "backends/cuda/kernels/launch.h"

// A step's copies of recurrent states and KV pages. A thread moves the same words of every entry of one array, so the
// copies take effect in order without a barrier.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerArray = 32;
constexpr int kWordsInFlight = 4;

__global__ void copy_kernel(const CacheArray* arrays, const __grid_constant__ CopyBatch batch) {
  constexpr int kStride = kBlocksPerArray * kThreads;
  const CacheArray array = arrays[blockIdx.y];
  const CopyList& list = array.paged ? batch.pages : batch.states;
  const int words = array.entry_bytes / sizeof(uint4);
  for (int c = 0; c < list.count; ++c) {
    const uint4* from = reinterpret_cast<uint4*>(array.base) + int64_t{list.copies[c].from} * words;
    uint4* to = reinterpret_cast<uint4*>(array.base) + int64_t{list.copies[c].to} * words;
    for (int first = blockIdx.x * kThreads + threadIdx.x; first < words; first += kWordsInFlight * kStride) {
      uint4 held[kWordsInFlight];
#pragma unroll
      for (int i = 0; i < kWordsInFlight; ++i) {
        if (first + i * kStride < words) held[i] = from[first + i * kStride];
      }
#pragma unroll
      for (int i = 0; i < kWordsInFlight; ++i) {
        if (first + i * kStride < words) to[first + i * kStride] = held[i];
      }
    }
  }
}

}  // namespace

void apply_copies(const CopyBatch& batch, const CacheArray* arrays, int array_count, cudaStream_t stream) {
  if (array_count == 0) return;
  copy_kernel<<<dim3(kBlocksPerArray, array_count), kThreads, 0, stream>>>(arrays, batch);
  check(cudaGetLastError(), "copying cached state");
}

}  // namespace sluice::cuda
