#pragma once

#include "backends/cuda/kernels/gemm_loaders.cuh"
#include "backends/cuda/kernels/moe.h"

// What the warps of experts_kernel share.
namespace sluice::cuda::experts {

using Phase = ExpertsPhase;
constexpr int kWarps = Experts::kWarps, kGroupRows = Experts::kGroupRows, kThreads = 32 * (kWarps + 4);
constexpr int kTasks = 6;

struct Maps {
  CUtensorMap weights[Phase::kCount];
};

struct alignas(16) Task {
  static constexpr int kRoute = Phase::kCount, kEnd = kRoute + 1;

  uint64_t rows;  // a byte for each
  uint8_t phase, count;
  uint16_t group;  // as Experts::hidden counts them
  uint16_t run, expert;

  __device__ bool is_up() const { return phase == Phase::kSharedUp || phase == Phase::kUp; }
  __device__ bool is_down() const { return phase >= Phase::kSharedDown; }
};

// What the epilogue needs. It comes with an item's last stage.
struct Brief {
  float scales[kWarps * kStripRows];
  float biases[kWarps * kStripRows];
  double squares[kGroupRows][2];  // the smallest copy that passes L1 by
  struct Target {
    int row;
    float weight;
    int square;  // which of the two is the row's
  } targets[kGroupRows];
};

constexpr int kInputsOffset = round_up<int>(sizeof(Brief), 128), kRowPadding = 16;
static_assert(kInputsOffset + kGroupRows * kRowPadding == Experts::kBriefBytes);

template <int kRows>
struct Tables {
  static constexpr int kRowWords = kRows / 32, kExpertGroups = kRows / kGroupRows;

  Phase phases[Phase::kCount];  // the constant cache is slow to index
  Task tasks[kTasks];
  std::byte task_barriers[kTasks * Ring::kBarrierBytes];
  std::byte stage_barriers[Experts::kMostStages * Ring::kBarrierBytes];
  uint64_t chosen, done;  // barriers: `choices` is complete; the block has published all its results
  // A weight whose last bits give way to the expert's number.
  uint32_t choices[kRows][kMaxChoices];
  // These start as zeros.
  struct alignas(16) Tallies {
    uint32_t rows_of[kMaxExperts][kRowWords];  // a bit for each row that chose the expert
    unsigned counts[kMaxExperts];
    uint32_t groups[kMaxExperts * kExpertGroups / 32];  // a bit for each that exists, expert after expert
  } tallies;
};

constexpr uint32_t kExpertBits = 2 * kMaxExperts - 1;  // all set for kAbsent

// They come first in shared memory.
template <int kRows>
__device__ __forceinline__ Tables<kRows>& tables_of() {
  static_assert(sizeof(Tables<kRows>) <= Experts::table_bytes(kRows));
  extern __shared__ __align__(1024) std::byte shared[];
  return *reinterpret_cast<Tables<kRows>*>(shared);
}

// What all roles share. The second part of a task is full when its results are stored.
struct Block {
  const Experts& job;
  Ring tasks, stages;
  int rows;

  __device__ __forceinline__ Task await_task() const {
    tasks.await_full();
    return *at_shared<Task>(tasks.data());
  }

  __device__ __forceinline__ Brief& brief() const { return *at_shared<Brief>(stages.data()); }
  __device__ __forceinline__ int row_groups() const { return ceil_div<unsigned>(rows, kGroupRows); }
  __device__ __forceinline__ int shared_groups() const { return job.shared ? row_groups() : 0; }

  __device__ __forceinline__ unsigned* finished(int group) const {
    return job.finished + group * Experts::kFinishedStride;
  }
};

__device__ __forceinline__ int input_pitch(int stage_tiles) { return stage_tiles * kPanelRowBytes + kRowPadding; }
__device__ __forceinline__ int weights_offset(int stage_tiles) {
  return kInputsOffset + kGroupRows * input_pitch(stage_tiles);
}

// The tallies are complete. The dealer is waiting, and a named barrier wakes it sooner than an mbarrier would.
constexpr int kTallyingThreads = 32 * (kWarps + 1);
__device__ __forceinline__ void arrive_tallied() {
  asm volatile("bar.arrive 2, %0;" ::"n"(kTallyingThreads) : "memory");
}
__device__ __forceinline__ void await_tallied() { asm volatile("bar.sync 2, %0;" ::"n"(kTallyingThreads) : "memory"); }

}  // namespace sluice::cuda::experts
