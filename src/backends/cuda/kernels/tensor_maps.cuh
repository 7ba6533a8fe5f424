#pragma once

#include <cuda.h>

#include "backends/cuda/kernels/pipeline.cuh"
#include "backends/cuda/kernels/queue.h"

// Hopper's tensor memory accelerator, which fills a GEMM's stage in one instruction for the weights and one for the
// inputs.
namespace sluice::cuda {

struct Dimension {
  int64_t size;
  int64_t stride;  // in bytes
  int box;
};

// The innermost dimension comes first.
CUtensorMap encode(const void* base, CUtensorMapDataType type, CUtensorMapSwizzle swizzle,
                   const Dimension (&dimensions)[4]);

struct GemmMaps {
  CUtensorMap weights[kMaxGemmSegments];  // [expert][strip][tile][word]
  CUtensorMap input;                      // [tile][row][column]
};

GemmMaps make_maps(const Gemm& gemm);

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
#endif
}

// Called by one lane, as one arrival. Data that is read `once` leaves L2 first, so that it evicts nothing of use.
__device__ __forceinline__ void copy_box(uint32_t target, const CUtensorMap& map, int3 corner, int bytes,
                                         Barrier landed, bool once) {
#if __CUDA_ARCH__ >= 900
  constexpr uint64_t kEvictFirst = 0x12F0000000000000, kEvictNormal = 0x1000000000000000;  // results of createpolicy
  asm volatile(
      "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%2], [%3, {%4, %5, "
      "%6, %7}], [%0], %8;" ::"r"(landed.address),
      "r"(bytes), "r"(target), "l"(&map), "r"(0), "r"(corner.x), "r"(corner.y), "r"(corner.z),
      "l"(once ? kEvictFirst : kEvictNormal)
      : "memory");
#endif
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int3 corner) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(0), "r"(corner.x),
               "r"(corner.y), "r"(corner.z));
#endif
}

}  // namespace sluice::cuda
