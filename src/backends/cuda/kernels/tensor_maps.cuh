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

// As [expert][strip][tile][word], for copy_box.
CUtensorMap map_weights(const PackedMatrix& weights, int box_tiles, int box_strips);

struct GemmMaps {
  CUtensorMap weights[kMaxGemmSegments];
  CUtensorMap outputs[kMaxGemmSegments];  // see store_box
  CUtensorMap input;                      // [tile][row][column]
};

GemmMaps make_maps(const Gemm& gemm);

// The three kinds of GEMM, which are compiled apart.
void launch_mma_gemm(const Gemm& gemm, const Queue& queue);
void launch_bf16_gemm(const Gemm& gemm, const Queue& queue);
void launch_fp8_gemm(const Gemm& gemm, const Queue& queue);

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

// Called by one lane. With `to_pair`, the box and its signal go to the same places in both blocks of the cluster.
__device__ __forceinline__ void copy_shared_box(uint32_t target, const CUtensorMap& map, int3 corner, Barrier landed,
                                                bool to_pair) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SLUICE_COPY(qualifier, mask)                                                                         \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" qualifier       \
               " [%1], [%2, {%3, %4, %5, %7}], [%0]" mask ";" ::"r"(landed.address),                         \
               "r"(target), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "h"(uint16_t{3}), "r"(0) \
               : "memory")
  if (to_pair) {
    SLUICE_COPY(".multicast::cluster", ", %6");
  } else {
    SLUICE_COPY("", "");
  }
#undef SLUICE_COPY
#endif
}

// Called by one lane, to store the first `rows` of a box of `box_rows`. The map has two dimensions that both step by a
// row. The inner one is as long as a box, so starting late in it cuts the box off, and the outer one makes up for that.
__device__ __forceinline__ void store_box(const CUtensorMap& map, uint32_t source, int column, int row, int rows,
                                          int box_rows) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1]; "
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(source), "r"(column), "r"(box_rows - rows), "r"(row + rows), "r"(0)
      : "memory");
#endif
}

// Until this thread's store_box calls have read their sources.
__device__ __forceinline__ void await_stored_boxes() {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int3 corner) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(0), "r"(corner.x),
               "r"(corner.y), "r"(corner.z));
#endif
}

}  // namespace sluice::cuda
