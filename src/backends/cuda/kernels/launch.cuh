#pragma once

#include <algorithm>

#include "backends/cuda/kernels/queue.h"

// How the `launch` functions start their kernels.
namespace sluice::cuda {

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  unsigned cluster_blocks = 1;
};

// Launches kKernel(arguments..., stamp).
template <auto kKernel, typename... Arguments>
void enqueue(const Queue& queue, const Grid& grid, const Arguments&... arguments) {
  // Kernels that share a multiprocessor must agree on how its memory is divided.
  static const int most_shared_bytes = [] {
    cudaFuncAttributes attributes;
    int device = 0, limit = 0;
    check(cudaGetDevice(&device), "preparing a kernel");
    check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "preparing a kernel");
    check(cudaFuncGetAttributes(&attributes, kKernel), "loading a kernel");
    limit -= static_cast<int>(attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "preparing a kernel");
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "preparing a kernel");
    return limit;
  }();
  if (grid.shared_bytes > most_shared_bytes) check(cudaErrorLaunchOutOfResources, "sizing shared memory");

  cudaLaunchAttribute attributes[]{{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                   {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = queue.overlap;
  attributes[1].val.clusterDim = {grid.cluster_blocks, 1, 1};
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = queue.stream,
                                  .attrs = attributes,
                                  .numAttrs = grid.cluster_blocks > 1 ? 2U
                                              : queue.overlap         ? 1U
                                                                      : 0U};
  check(cudaLaunchKernelEx(&config, kKernel, arguments..., queue.stamp), "launching a kernel");
}

// Calls `body` with the one of kValues that equals `value`, as a compile-time constant.
template <auto... kValues, typename T, typename Body>
void dispatch(T value, Body body) {
  const bool found = ((value == kValues && (body(std::integral_constant<T, kValues>{}), true)) || ...);
  if (!found) check(cudaErrorInvalidValue, "choosing a kernel");
}

}  // namespace sluice::cuda
