#include "backends/cuda/kernels/launch.h"

// A step's copies of recurrent states and KV pages, on the device or to and from host memory. A thread moves the same
// words of every entry of one array, so the copies take effect in order without a barrier.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerArray = 32;
constexpr int kWordsInFlight = 4;

__global__ void copy_kernel(const CacheArray* arrays, const __grid_constant__ CopyBatch batch) {
  constexpr int kStride = kBlocksPerArray * kThreads;
  const CacheArray array = arrays[blockIdx.y];
  const CopyList& list = batch.lists[array.kind];
  const int words = array.entry_bytes / sizeof(uint4);
  for (int c = 0; c < list.count; ++c) {
    const CacheCopy& copy = list.copies[c];
    const auto entry = [&](int64_t index) {
      return reinterpret_cast<uint4*>(index == CacheCopy::kHost ? copy.host + array.host_offset
                                                                : array.base + index * array.entry_bytes);
    };
    const uint4* from = entry(copy.from);
    uint4* to = entry(copy.to);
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
  copy_kernel<<<dim3(kBlocksPerArray, array_count), kThreads, 0, stream>>>(arrays, batch);
  check(cudaGetLastError(), "copying cached state");
}

}  // namespace sluice::cuda
