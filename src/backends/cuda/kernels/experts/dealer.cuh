#pragma once

#include "backends/cuda/kernels/experts/block.cuh"

// The warp that draws tickets, turns them into tasks, and streams their weights.
namespace sluice::cuda::experts {

// How many bits of `word` are set below this lane's. Negative if its own is not, whatever is added.
__device__ __forceinline__ int rank_in(uint32_t word) {
  return word >> lane_index() & 1 ? __popc(word & (1U << lane_index()) - 1) : INT32_MIN / 2;
}

template <int kPerLane, int kRows>
class Dealer : Block {
 public:
  __device__ __forceinline__ Dealer(const Block& block, const Maps& maps)
      : Block(block), maps_(maps), oldest_(stages) {}

  __device__ __forceinline__ void run() {
    ticket_ = blockIdx.x;
    draw();
    deal<Phase::kRouter>(row_groups());
    deal<Phase::kSharedUp>(row_groups());
    post({.phase = Task::kRoute});
    await_tallied();
    const int groups = count_groups();
    deal<Phase::kUp>(groups);
    deal<Phase::kSharedDown>(row_groups());
    deal<Phase::kDown>(groups);
    post({.phase = Task::kEnd});
    if (blockIdx.x == 0) pass_turn(job.next_turn);
    if (job.next.weights) prefetch_until(job.next, {shared_address(&tables.done)});
  }

 private:
  static constexpr int kExpertGroups = Tables<kRows>::kExpertGroups, kLaneWords = kPerLane * kExpertGroups / 32;

  // An item ahead.
  __device__ __forceinline__ void draw() { draw_ticket(drawn_, job.tickets, lane_index() == 0); }

  template <int kPhase>
  __device__ __forceinline__ void deal(int groups) {
    const Phase& phase = job.phases[kPhase];
    const unsigned first = end_;
    end_ += groups * phase.runs;
#pragma unroll 1
    for (; ticket_ < end_; draw()) {
      const unsigned index = ticket_ - first, group = __fdividef(index + 0.5F, phase.runs);
      Task task{.phase = kPhase,
                .group = static_cast<uint16_t>(group),
                .run = static_cast<uint16_t>(index - group * phase.runs)};
      if constexpr (kPhase == Phase::kUp || kPhase == Phase::kDown) {
        find_group(task);
      } else {
        task.rows = 0x0706050403020100 + 0x0101010101010101 * (group * kGroupRows);
        task.count = min(rows - group * kGroupRows, kGroupRows);
      }
      post(task);
      load(phase, maps_.weights[kPhase], task, kPhase == Phase::kUp || kPhase == Phase::kDown || rows <= kGroupRows);
      ticket_ = gridDim.x + uniform(drawn_);
    }
  }

  __device__ __forceinline__ void post(const Task& task) {
    tasks.await_free();
    if (lane_index() == 0) *at_shared<Task>(tasks.data()) = task;
    tasks.full().arrive_as_warp();
    tasks.advance();
  }

  __device__ __forceinline__ int count_groups() {
    int own = 0;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) own += __popc(tables.tallies.groups[lane_index() * kLaneWords + i]);
    int end = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane_index() >= distance) end += earlier;
    }
    groups_before_ = end - own;
    return __shfl_sync(kAllLanes, end, 31);
  }

  // An expert's rows are cut into groups in their order, and so in the same way in every block.
  __device__ __forceinline__ void find_group(Task& task) const {
    const int lane = 31 - __clz(__ballot_sync(kAllLanes, groups_before_ <= task.group));
    int index = lane * kLaneWords, left = task.group - __shfl_sync(kAllLanes, groups_before_, lane);
    uint32_t word = tables.tallies.groups[index];
#pragma unroll 1
    for (; left >= __popc(word); word = tables.tallies.groups[++index]) left -= __popc(word);
    const unsigned bit = 32 * index + 31 - __clz(__ballot_sync(kAllLanes, rank_in(word) == left));
    task.expert = bit / kExpertGroups;
    task.group += shared_groups();
    int before = -static_cast<int>(bit % kExpertGroups) * kGroupRows;
    uint64_t own = 0;
#pragma unroll
    for (int i = 0; i < Tables<kRows>::kRowWords; ++i) {
      const uint32_t members = tables.tallies.rows_of[task.expert][i];
      const unsigned token = before + rank_in(members);
      if (token < kGroupRows) own |= uint64_t{32U * i + lane_index()} << 8 * token;
      before += __popc(members);
    }
    task.rows = __reduce_or_sync(kAllLanes, static_cast<uint32_t>(own)) |
                uint64_t{__reduce_or_sync(kAllLanes, static_cast<uint32_t>(own >> 32))} << 32;
    task.count = min(before, kGroupRows);
  }

  __device__ __forceinline__ void load(const Phase& phase, const CUtensorMap& map, const Task& task, bool once) {
#pragma unroll 1
    for (int tile = 0; tile < phase.weights.k_tiles; tile += phase.stage_tiles, stages.advance()) {
      if (in_flight_ == job.window) {
        oldest_.await_full(kWeights);
        oldest_.advance();
      } else {
        ++in_flight_;
      }
      stages.await_free();
      if (is_elected()) {
        copy_box(stages.data() + weights_offset(phase.stage_tiles), map,
                 {tile, task.run * phase.item_strips, task.expert}, phase.box_bytes, stages.full(kWeights), once);
      }
    }
  }

  Tables<kRows>& tables = tables_of<kRows>();
  const Maps& maps_;
  Ring oldest_;
  int in_flight_ = 0;
  unsigned ticket_, drawn_, end_ = 0;
  int groups_before_;  // those of this lane's experts
};

}  // namespace sluice::cuda::experts
