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

__device__ __forceinline__ void copy_async_if(bool wanted, uint32_t target, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(target),
               "l"(source), "r"(int{wanted})
               : "memory");
}

template <typename T>
__device__ __forceinline__ T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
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

  // One arrival for the whole warp, unless the barrier is null.
  __device__ void arrive_as_warp() const {
    __syncwarp();
    if (lane_index() == 0 && address != 0) arrive();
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

// One warp's place in a ring of stages. After the stages come a barrier for "full" and one for "free" of each.
class Ring {
 public:
  __device__ Ring(const void* memory, int stages, int stage_bytes)
      : first_(shared_address(memory)),
        end_(first_ + stages * stage_bytes),
        stages_(stages),
        stage_bytes_(stage_bytes) {}

  // Called by the whole block.
  __device__ void initialise(int filling_arrivals, int reading_warps) const {
    if (threadIdx.x < stages_) {
      Barrier{end_ + 16 * threadIdx.x}.initialise(filling_arrivals);
      Barrier{end_ + 16 * threadIdx.x + 8}.initialise(reading_warps);
#if __CUDA_ARCH__ >= 900
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
  }

  __device__ uint32_t data() const { return data_; }
  __device__ Barrier full() const { return {barriers_}; }
  __device__ Barrier free() const { return {barriers_ + 8}; }
  __device__ void await_full() const { full().await(parity_); }
  __device__ void await_free() const { free().await(parity_ ^ 1); }

  __device__ void advance() {
    data_ += stage_bytes_;
    barriers_ += 16;
    if (data_ == end_) data_ = first_, barriers_ = end_, parity_ ^= 1;
  }

 private:
  uint32_t first_, end_;
  int stages_, stage_bytes_;
  uint32_t data_ = first_, barriers_ = end_;
  int parity_ = 0;
};

// A barrier for the block's first kThreads.
template <int kThreads>
__device__ __forceinline__ void synchronise_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

}  // namespace sluice::cuda
