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
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(valid ? 16 : 0)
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
__device__ __forceinline__ T* at_shared(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

__device__ __forceinline__ void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Unlike prefetch_to_l2 it is forgotten at once: it holds up neither the copy engine nor the block's end.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l2(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// The same place in another block of the cluster.
__device__ __forceinline__ uint32_t in_block(uint32_t address, int block) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
#endif
  return address;
}

// Stores to another block, and counts the 16 bytes at its `barrier`.
__device__ __forceinline__ void send(uint32_t target, const float (&values)[4], uint32_t barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
#endif
}

__device__ __forceinline__ void synchronise_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
#endif
}

// Publishes what the block wrote before its last barrier.
__device__ __forceinline__ void count_up(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// For a ticket that is needed later. atomicAdd would wait for it at once, to share it among the lanes.
__device__ __forceinline__ void draw_ticket(unsigned& ticket, unsigned* counter, bool draws) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xFFFFFFFF; }"
               : "=r"(ticket)
               : "l"(counter), "r"(int{draws}));
}

__device__ __forceinline__ unsigned load_count(const unsigned* counter) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

__device__ __forceinline__ void await_count(const unsigned* counter, unsigned count) {
  while (load_count(counter) < count) continue;
}

// See Gemm::turn. It orders no memory.
__device__ __forceinline__ void await_turn(const volatile unsigned* turn) {
  while (turn && *turn == 0) __nanosleep(100);
}

__device__ __forceinline__ void pass_turn(volatile unsigned* next_turn) {
  if (next_turn) *next_turn = 1;
}

// For data that is its own signal, and may be read again and again.
__device__ __forceinline__ float load_afresh(const float* address) {
  float value;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ uint4 load_afresh(const uint4* address) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address)
               : "memory");
  return words;
}

// An mbarrier.
struct Barrier {
  uint32_t address;

  __device__ void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }

  // One arrival for the whole warp. A branch here would cost the loop around it its uniform registers.
  __device__ void arrive_as_warp() const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; .reg .b64 state; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(
            address),
        "r"(int{is_elected()})
        : "memory");
  }

  // The same, in both blocks of a cluster of two.
  __device__ void arrive_in_pair() const {
    __syncwarp();
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, 2; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
                     in_block(address, lane_index() % 2)),
                 "r"(lane_index())
                 : "memory");
#endif
  }

  // Arrives, and holds the phase open until `bytes` of bulk copies have landed.
  __device__ void expect(int bytes) const {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
#endif
  }

  // Arrives once this thread's copy_async calls so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  __device__ bool passed(int parity) const {
    int done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address), "r"(parity)
                 : "memory");
    return done;
  }

  __device__ void await(int parity) const {
#if __CUDA_ARCH__ >= 900
#define SLUICE_BARRIER_TEST "try_wait.parity.shared.b64 done, [%0], %1, 1000000"  // may sleep, for up to 1 ms
#else
#define SLUICE_BARRIER_TEST "test_wait.parity.shared.b64 done, [%0], %1"
#endif
    asm volatile("{ .reg .pred done; AGAIN: mbarrier." SLUICE_BARRIER_TEST "; @!done bra AGAIN; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
#undef SLUICE_BARRIER_TEST
  }
};

// Called by one lane, after `landed` has been told to expect the bytes.
__device__ __forceinline__ void copy_bulk(uint32_t target, const void* source, int bytes, Barrier landed) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(landed.address)
               : "memory");
#endif
}

// The same for data that is read once. It leaves L2 first, and so evicts nothing of use.
__device__ __forceinline__ void copy_bulk_once(uint32_t target, const void* source, int bytes, Barrier landed) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], once; "
      "}" ::"r"(target),
      "l"(source), "r"(bytes), "r"(landed.address)
      : "memory");
#endif
}

// One warp's place in a ring of stages. After the stages come the barriers of each: one that its readers have freed it,
// and one for each of its two parts that it is full.
class Ring {
 public:
  static constexpr int kBarrierBytes = 32;

  __device__ Ring(const void* memory, int stages, int stage_bytes)
      : Ring(shared_address(memory), shared_address(memory) + stages * stage_bytes, stages, stage_bytes) {}

  // With the barriers elsewhere.
  __device__ Ring(uint32_t data, uint32_t barriers, int stages, int stage_bytes)
      : stages_(stages), stage_bytes_(stage_bytes), data_(data), barriers_(barriers) {}

  // Called by the whole block, at the first stage.
  __device__ void initialise(int reader_arrivals, int first_arrivals, int second_arrivals = 1) const {
    set_up(warp_index(), reader_arrivals, first_arrivals, second_arrivals);
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
  }

  // The same, if another ring's `initialise` follows.
  __device__ void prepare(int reader_arrivals, int first_arrivals, int second_arrivals = 1) const {
    set_up(blockDim.x / 32 - 1 - warp_index(), reader_arrivals, first_arrivals, second_arrivals);
  }

  __device__ uint32_t data() const { return data_; }
  __device__ Barrier free() const { return {barriers_}; }
  __device__ Barrier full(int part = 0) const { return {barriers_ + 8 + 8 * part}; }
  __device__ void await_full(int part = 0) const { full(part).await(parity_); }
  __device__ bool is_free() const { return uniform(free().passed(parity_ ^ 1)); }
  __device__ void await_free() const { free().await(parity_ ^ 1); }

  __device__ void advance() {
    const int step = ++stage_ == stages_ ? 1 - stages_ : 1;
    data_ += step * stage_bytes_;
    barriers_ += step * kBarrierBytes;
    if (stage_ == stages_) stage_ = 0, parity_ ^= 1;
  }

 private:
  // The lanes of one warp would initialise their barriers one after the other, so each warp takes a stage.
  __device__ void set_up(int turn, int reader_arrivals, int first_arrivals, int second_arrivals) const {
#pragma unroll 1
    for (int stage = turn; stage < stages_; stage += blockDim.x / 32) {
      const uint32_t barriers = barriers_ + kBarrierBytes * stage;
      if (is_elected()) {
        Barrier{barriers}.initialise(reader_arrivals);
        Barrier{barriers + 8}.initialise(first_arrivals);
        Barrier{barriers + 16}.initialise(second_arrivals);
      }
    }
  }

  int stages_, stage_bytes_;
  uint32_t data_, barriers_;
  int stage_ = 0, parity_ = 0;
};

// A barrier for the block's first kThreads.
template <int kThreads>
__device__ __forceinline__ void synchronise_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

}  // namespace sluice::cuda
