#pragma once

#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/kernels/experts/block.cuh"
#include "backends/cuda/kernels/narrow_product.cuh"
#include "backends/cuda/kernels/scores.cuh"

// The warps that route and multiply.
namespace sluice::cuda::experts {

__device__ __forceinline__ void clear_absent(const Experts& job, int row, const Choice& choice) {
  const int pieces = job.phases[Phase::kDown].weights.strips * kStripRows / 8;
  for (unsigned left = __ballot_sync(kAllLanes, choice.expert == kAbsent); left != 0; left &= left - 1) {
    uint4* output = reinterpret_cast<uint4*>(job.outputs) + (row * job.choices() + __ffs(left) - 1) * pieces;
#pragma unroll 1
    for (int i = lane_index(); i < pieces; i += 32) output[i] = {};
  }
}

// This lane's choice for a row, as Tables::choices has it.
template <int kPerLane>
__device__ __forceinline__ uint32_t choose(const Experts& job, int row) {
  Scores<kPerLane> scores;
  do scores.load(job, row);
  while (!scores.complete());
  const Choice choice = scores.choose(job);
  if (__builtin_expect(job.held < job.experts, 0) && blockIdx.x == row % gridDim.x) clear_absent(job, row, choice);
  return (__float_as_uint(choice.weight) + kMaxExperts & ~kExpertBits) | (choice.expert & kExpertBits);
}

template <int kPerLane, int kRows>
class Multiplier : Block {
 public:
  __device__ __forceinline__ Multiplier(const Block& block, int warp) : Block(block), warp_(warp) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    await_predecessor(stamp);
    for (;; tasks.advance()) {
      const int phase = uniform(await_task().phase);
      if (phase == Task::kRoute) route();
      if (phase < Phase::kCount) multiply(tables.phases[phase], phase == Phase::kRouter);
      tasks.full(1).arrive_as_warp();
      tasks.free().arrive();
      if (phase == Task::kEnd) break;
    }
  }

 private:
  __device__ __forceinline__ void route() const {
    if (rows <= kWarps) {
      if (warp_ < rows) tally(warp_, lane_, choose<kPerLane>(job, warp_));
    } else {
#pragma unroll 1
      for (int index = threadIdx.x; index < rows * kMaxChoices / 4; index += 32 * kWarps) {
        uint4 four;
        do four = load_afresh(reinterpret_cast<const uint4*>(job.published) + index);
        while (max(max(four.x, four.y), max(four.z, four.w)) == kNoSum);
        const uint32_t choices[]{four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) tally(index / 4, index % 4 * 4 + i, choices[i]);
      }
    }
    __syncwarp();
    arrive_tallied();
    Barrier{shared_address(&tables.chosen)}.arrive();
  }

  __device__ __forceinline__ void tally(int row, int index, uint32_t choice) const {
    if (index < kMaxChoices) tables.choices[row][index] = choice;
    const unsigned expert = choice & kExpertBits;
    if (index >= job.top_k || expert == kExpertBits) return;
    auto& tallies = tables.tallies;
    const unsigned bit = expert * Tables<kRows>::kExpertGroups + atomicAdd(tallies.counts + expert, 1) / kGroupRows;
    atomicOr(&tallies.rows_of[expert][row / 32], 1U << row % 32);
    atomicOr(tallies.groups + bit / 32, 1U << bit % 32);
  }

  __device__ __forceinline__ void multiply(const Phase& phase, bool router) {
    float4 sums;
    if (router) {
      sums = sum<Codec<Packing::bf16>, 1, kWarps>(phase.weights.k_tiles);
      add_across_warps(sums);
    } else {
      with_codec(static_cast<Packing>(uniform(static_cast<int>(phase.weights.packing))), [&](auto codec) {
        constexpr int kTiles = Experts::stage_tiles_of(decltype(codec)::kPacking);
        sums = sum<decltype(codec), kTiles, kTiles>(phase.weights.k_tiles);
      });
    }
    if (warp_ < phase.item_strips) store(sums, phase);
    stages.free().arrive();
    stages.advance();
  }

  // Over the warp's kTiles of each stage. It leaves the last stage unfreed.
  template <typename Codec, int kTiles, int kStageTiles>
  __device__ __forceinline__ float4 sum(int k_tiles) {
    constexpr int kBytes = tile_bytes(Codec::kPacking);
    const int to_scales = in_register(distance_to_scales(Codec::kPacking));
    const int weights = in_register(weights_offset(kStageTiles) + warp_ * kTiles * kBytes + 16 * lane_);
    const int inputs = in_register(kInputsOffset + lane_ % 8 * input_pitch(kStageTiles) + lane_ / 8 * 16 +
                                   (kTiles < kStageTiles ? warp_ * kPanelRowBytes : 0));
    NarrowProduct product;
#pragma unroll 1
    for (int left = uniform(k_tiles);; stages.advance()) {
      stages.await_full(kWeights);
      typename Codec::Share shares[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        shares[tile] = Codec::load(stages.data() + weights + tile * kBytes, to_scales);
      stages.await_full(kInputs);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        product.add_tile<Codec>(shares[tile], stages.data() + inputs + tile * kPanelRowBytes);
      left -= kStageTiles;
      if (left <= 0) return product.sums();
      stages.free().arrive();
    }
  }

  // Into the first warp, through the tile that each has used up.
  __device__ __forceinline__ void add_across_warps(float4& sums) const {
    const auto part = [&](int warp) {
      return at_shared<float4>(stages.data() + weights_offset(kWarps) + warp * tile_bytes(Packing::bf16) + 16 * lane_);
    };
    *part(warp_) = sums;
    synchronise_first<32 * kWarps>();
    if (warp_ > 0) return GroupCore::see_shared_writes();  // the copy engine will overwrite them
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) accumulate(sums, 1, *part(warp));
  }

  // A lane has two neighbouring features of two tokens.
  __device__ __forceinline__ void store(float4 sums, const Phase& phase) const {
    const Task task = *at_shared<Task>(tasks.data());
    const int own = warp_ * kStripRows + lane_ / 4 * 2, feature = task.run * phase.item_strips * kStripRows + own;
    const int features = phase.weights.strips * kStripRows, first = lane_ % 4 * 2;
    const int count = feature < features ? task.count - first : 0;
    const float2 scales = *reinterpret_cast<const float2*>(brief().scales + own);
    const float2 biases = phase.biases ? *reinterpret_cast<const float2*>(brief().biases + own) : float2{};
    const Brief::Target targets[2]{brief().targets[first], brief().targets[first + 1]};
    const auto store_both = [&](auto factor, auto write) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float by = factor(i);
        write(i < count, targets[i], fmaf((i ? sums.y : sums.x) * scales.x, by, biases.x),
              fmaf((i ? sums.w : sums.z) * scales.y, by, biases.y));
      }
    };
    const auto norm = [&](int i) {
      return inverse_rms(job.input_norm, job.input_norm.squares ? brief().squares[first + i][targets[i].square] : 0);
    };
    if (task.is_down()) {
      store_both([](int) { return 1.0F; },
                 [&](bool live, Brief::Target to, float even, float odd) {
                   if (live) store_pair(job.outputs + (to.row * features + feature), even * to.weight, odd * to.weight);
                 });
    } else if (task.phase == Phase::kRouter) {
      store_both(norm, [&](bool live, Brief::Target to, float even, float odd) {
        if (live) __stcg(reinterpret_cast<float2*>(job.logits + (to.row * features + feature)), float2{even, odd});
      });
    } else if (__builtin_expect(job.gated && job.activation == Activation::silu, 1)) {
      store_both(norm, [&](bool live, Brief::Target to, float gate, float up) {
        if (live) job.hidden[to.row * job.hidden_stride + feature / 2] = narrow(silu(gate) * up);
      });
    } else {
      store_both(norm, [&](bool live, Brief::Target to, float even, float odd) {
        Bf16* row = job.hidden + to.row * job.hidden_stride;
        if (live && job.gated) row[feature / 2] = narrow(activate(job.activation, even, odd));
        if (live && !job.gated)
          store_pair(row + feature, activate(job.activation, even), activate(job.activation, odd));
      });
    }
  }

  int warp_;
  Tables<kRows>& tables = tables_of<kRows>();
  const int lane_ = in_register(lane_index());
};

}  // namespace sluice::cuda::experts
