#pragma once

#include "backends/cuda/kernels/experts/block.cuh"

// The warp that brings each task's inputs and its Brief.
namespace sluice::cuda::experts {

// Four lanes look after each token of a group.
template <int kRows>
class Feeder : Block {
 public:
  __device__ __forceinline__ explicit Feeder(const Block& block) : Block(block) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    for (;; tasks.advance()) {
      const Task task = await_task();
      tasks.free().arrive();
      if (task.phase == Task::kEnd) break;
      if (task.phase != Task::kRoute) feed(task, stamp);
    }
    await_all_copies();
  }

 private:
  __device__ __forceinline__ Brief::Target output_of(const Task& task, int row) const {
    Barrier{shared_address(&tables.chosen)}.await(0);
    int choice = task.phase == Phase::kDown ? 0 : job.top_k;
#pragma unroll
    for (int round = 0; round < kMaxChoices / 4; ++round) {
      const int i = 4 * round + lane_ % 4;
      if (i < job.top_k && (tables.choices[row][i] & kExpertBits) == task.expert) choice = max(choice, i);
    }
    choice = lanes_max<1, 4>(choice);
    return {row * job.choices() + choice, __uint_as_float(tables.choices[row][choice] & ~kExpertBits)};
  }

  // One look covers the groups of the next few items too.
  __device__ __forceinline__ void await_hidden(int wanted) {
    const int group = wanted + lane_;
    const int runs = group < shared_groups() ? job.phases[Phase::kSharedUp].runs : job.phases[Phase::kUp].runs;
    while (wanted - first_seen_ >= 32 || (seen_finished_ >> (wanted - first_seen_) & 1) == 0) {
      seen_finished_ = __ballot_sync(kAllLanes, load_count(finished(group)) == runs);
      first_seen_ = wanted;
    }
    __syncwarp();
  }

  __device__ __forceinline__ void feed(const Task& task, uint64_t* stamp) {
    const Phase phase = tables.phases[task.phase];
    const int count = task.count, row = task.rows >> 8 * min(lane_ / 4, count - 1) & 0xFF,
              hidden_row = task.group * kGroupRows + lane_ / 4;
    const int pieces = 8 * phase.weights.k_tiles, stage_pieces = 8 * phase.stage_tiles,
              pitch = input_pitch(phase.stage_tiles);
    const uint4* inputs = reinterpret_cast<const uint4*>(task.is_down() ? job.hidden : job.input);
    const unsigned start = task.is_down() ? hidden_row * (job.hidden_stride / 8U) : row * pieces;
    const double* squares = job.input_norm.squares + row * job.input_norm.squares_stride;
    const int square = reinterpret_cast<uintptr_t>(squares) / sizeof(double) % 2;
    const Brief::Target target =
        task.is_down() ? output_of(task, row) : Brief::Target{task.is_up() ? hidden_row : row, 1, square};
    const int feature = task.run * phase.item_strips * kStripRows + 4 * lane_,
              features = phase.weights.strips * kStripRows;
    const int scales = task.expert * features + min(feature, features - 4);
    prefetch_line(phase.weights.row_scales + scales);
    if (!std::exchange(waited_, true)) await_predecessor(stamp);
    if (task.is_down()) await_hidden(task.group);

#pragma unroll 1
    for (int first = 0; first < pieces; stages.advance()) {
      stages.await_free();
      // Past the end of K the weights are zeros, and any finite inputs will do.
      const uint32_t stage = stages.data() + kInputsOffset + 16 * lane_;
      const unsigned piece = min(first + lane_, pieces - 1), further = min(first + lane_ + 32, pieces - 1);
#pragma unroll 2
      for (int token = 0; token < count; ++token) {
        const unsigned source = __shfl_sync(kAllLanes, start, 4 * token);
        copy_async_if(lane_ < stage_pieces, stage + token * pitch, inputs + (source + piece));
        if (stage_pieces > 32) copy_async(stage + token * pitch + 512, inputs + (source + further));
      }
      first += stage_pieces;
      if (first >= pieces) {
        copy_async(shared_address(brief().scales + 4 * lane_), phase.weights.row_scales + scales);
        if (phase.biases) copy_async(shared_address(brief().biases + 4 * lane_), phase.biases + scales);
        copy_async_if(lane_ % 4 == 0 && job.input_norm.squares && !task.is_down(),
                      shared_address(brief().squares + lane_ / 4), squares - square);
        if (lane_ % 4 == 0) brief().targets[lane_ / 4] = target;
      }
      stages.full(kInputs).arrive_after_copies();
      stages.full(kInputs).arrive();
    }
  }

  Tables<kRows>& tables = tables_of<kRows>();
  const int lane_ = in_register(lane_index());
  bool waited_ = false;
  int first_seen_ = 0;
  unsigned seen_finished_ = 0;  // a bit for each group from that one on
};

}  // namespace sluice::cuda::experts
