#pragma once

#include "backends/cuda/kernels/primitives.cuh"

// Asynchronous copies into shared memory, and the ring of stages through which loading warps feed multiplying ones.
namespace sluice::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Copies kBytes, or writes zeros if not `valid`.
template <int kBytes = 16>
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, bool valid = true) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source), "r"(valid ? 8 : 0)
                 : "memory");
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

__device__ __forceinline__ void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// An mbarrier.
struct Barrier {
  uint32_t address;

  __device__ void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }

  // Arrives once this thread's copy_async calls so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  __device__ void await(int parity) const {
#if __CUDA_ARCH__ >= 900
#define SLUICE_BARRIER_TEST "try_wait"
#else
#define SLUICE_BARRIER_TEST "test_wait"
#endif
    asm volatile("{ .reg .pred done; AGAIN: mbarrier." SLUICE_BARRIER_TEST
                 ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
#undef SLUICE_BARRIER_TEST
  }
};

// One warp's place in a ring of stages. Each stage has a barrier for "full" and one for "free".
class Ring {
 public:
  __device__ Ring(const void* barriers, int stages) : barriers_(shared_address(barriers)), stages_(stages) {}

  // Called by the whole block.
  __device__ void initialise(int filling_arrivals, int reading_warps) const {
    if (threadIdx.x < stages_) {
      Barrier{barriers_ + 16 * threadIdx.x}.initialise(filling_arrivals);
      Barrier{barriers_ + 16 * threadIdx.x + 8}.initialise(reading_warps);
    }
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
  }

  __device__ int stage() const { return stage_; }
  __device__ Barrier full() const { return {barriers_ + 16 * stage_}; }
  __device__ void await_full() const { full().await(parity_); }
  __device__ void await_free() const { Barrier{barriers_ + 16 * stage_ + 8}.await(parity_ ^ 1); }

  // Called by a whole reading warp.
  __device__ void release(int stage) const {
    __syncwarp();
    if (lane_index() == 0) Barrier{barriers_ + 16 * stage + 8}.arrive();
  }

  __device__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  uint32_t barriers_;
  int stages_;
  int stage_ = 0;
  int parity_ = 0;
};

// `count` equal pieces of global memory, and where they go.
struct Pieces {
  uint32_t target;
  int target_stride;
  const std::byte* source;
  int64_t source_stride;
  int bytes;
  int count;  // at most 32
};

#if __CUDA_ARCH__ >= 900

constexpr int kPiecesArrivals = 1;

// Called by a whole warp. Data that is read `once` leaves L2 first, so that it evicts no activations.
__device__ __forceinline__ void copy_pieces(const Pieces& pieces, Barrier landed, bool once) {
  constexpr uint64_t kEvictFirst = 0x12F0000000000000, kEvictNormal = 0x1000000000000000;  // results of createpolicy
  const int lane = lane_index();
  if (lane == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(landed.address),
                 "r"(pieces.bytes * pieces.count)
                 : "memory");
  }
  __syncwarp();
  if (lane < pieces.count) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(pieces.target + lane * pieces.target_stride),
        "l"(pieces.source + lane * pieces.source_stride), "r"(pieces.bytes), "r"(landed.address),
        "l"(once ? kEvictFirst : kEvictNormal)
        : "memory");
  }
}

__device__ __forceinline__ void prefetch_to_l2(const std::byte* start, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

#else

constexpr int kPiecesArrivals = 32;

__device__ __forceinline__ void copy_pieces(const Pieces& pieces, Barrier landed, bool) {
  for (int piece = 0; piece < pieces.count; ++piece) {
    for (int offset = 16 * lane_index(); offset < pieces.bytes; offset += 16 * 32) {
      copy_async(pieces.target + piece * pieces.target_stride + offset,
                 pieces.source + piece * pieces.source_stride + offset);
    }
  }
  landed.arrive_after_copies();
}

__device__ __forceinline__ void prefetch_to_l2(const std::byte* start, int bytes) {
  for (int offset = 0; offset < bytes; offset += 128) asm volatile("prefetch.global.L2 [%0];" ::"l"(start + offset));
}

#endif

// A barrier for the block's first kThreads.
template <int kThreads>
__device__ __forceinline__ void synchronise_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

}  // namespace sluice::cuda
