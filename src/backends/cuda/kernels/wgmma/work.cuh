#pragma once

#include "backends/cuda/kernels/gemm_work.cuh"

// Who does what in the `wgmma` GEMM. A team is a block, a pair of blocks that share their inputs and take
// neighbouring runs of strips, or a few that split K (GemmTiling::joined). Outputs are dealt to the teams in waves.
// Those of a last, partial wave are laid end to end along K and cut into equal pieces (Stream-K; Osama et al., arXiv
// 2301.03598), which are done first, so that their sums are there when the blocks come to join them.
namespace sluice::cuda {

constexpr int kWhole = -1;

// A GemmItem's `index` is here the place of its sums in Gemm::parts, or kWhole.
class Division {
 public:
  __device__ __forceinline__ explicit Division(const Gemm& gemm)
      : gemm_(gemm), count_(__ldcg(gemm.count)), runs_(gemm.tiling.paired ? ceil_div(gemm.items, 2) : gemm.items) {
    // Where the count can only make one group, no address waits for it.
    if (gemm.groups || gemm.rows > gemm.tiling.tokens) {
      groups_ = gemm.groups ? count_ : ceil_div(count_, gemm.tiling.tokens);
      pin(groups_);
    }
    const GemmTiling& tiling = gemm.tiling;
    const int outputs = runs_ * groups_;
    split_outputs = tiling.split_outputs_of(outputs);
    whole_outputs = outputs - split_outputs;
    sharers = min(tiling.teams, split_outputs * min(tiling.splits, stages()));
  }

  __device__ __forceinline__ int team_size() const { return gemm_.tiling.team_size(); }
  __device__ __forceinline__ int stages() const { return gemm_.segments[0].weights.k_tiles / gemm_.tiling.stage_tiles; }

  // In the stages of the split outputs: where a team's share begins, and whose share holds a stage.
  __device__ __forceinline__ int edge(unsigned team) const { return team * split_outputs * stages() / sharers; }
  __device__ __forceinline__ int sharer(unsigned stage) const {
    return ((stage + 1) * sharers - 1) / (split_outputs * stages());
  }

  __device__ __forceinline__ int place(int team, int split_output, int member) const {
    return (team + split_output) * team_size() + member;
  }

  // The strips and rows of a team's `member`. One that is left without strips reads the first and stores nothing.
  __device__ __forceinline__ GemmItem locate(unsigned output, int member) const {
    GemmItem item{.index = kWhole, .end_tile = gemm_.segments[0].weights.k_tiles};
    unsigned run = output % runs_;
    if (gemm_.groups) {
      const int4 fields = __ldcg(reinterpret_cast<const int4*>(gemm_.groups + output / runs_));
      item.group = {fields.x, fields.y, fields.z, fields.w};
    } else {
      const unsigned band = output / (kBandGroups * runs_) * kBandGroups, in_band = output - band * runs_;
      const unsigned band_groups = min(kBandGroups, groups_ - band);
      const int first = (band + in_band % band_groups) * gemm_.tiling.tokens;
      item.group = {0, first, min(gemm_.tiling.tokens, count_ - first), first};
      run = in_band / band_groups;
    }
    if (gemm_.tiling.paired) run = 2 * run + member;
    if (const unsigned joined = gemm_.tiling.joined; joined > 1) {
      item.first_tile = member * stages() / joined * gemm_.tiling.stage_tiles;
      item.end_tile = (member + 1) * stages() / joined * gemm_.tiling.stage_tiles;
    }
    if (run >= gemm_.items) return item;
    while (run >= gemm_.segments[item.segment].items) run -= gemm_.segments[item.segment++].items;
    const GemmSegment& segment = gemm_.segments[item.segment];
    item.first_strip = run * segment.item_strips;
    item.strips = min(segment.item_strips, segment.weights.strips - item.first_strip);
    return item;
  }

  int whole_outputs, split_outputs, sharers;

 private:
  const Gemm& gemm_;
  int count_;
  int groups_ = 1;
  unsigned runs_;
};

// Calls `visit` with each of this block's items.
template <typename Visit>
__device__ __forceinline__ void for_each_item(const Gemm& gemm, uint64_t* stamp, Visit visit) {
  if (gemm.just_routed) await_predecessor(stamp);
  const Division division(gemm);
  const int team = blockIdx.x / division.team_size(), member = blockIdx.x % division.team_size();
  const int stages = division.stages(), stage_tiles = gemm.tiling.stage_tiles;
  int stage = team < division.sharers ? division.edge(team) : 0;
  const int end = team < division.sharers ? division.edge(team + 1) : 0;
  int whole = team;

  const auto take = [&] {
    const bool split = stage < end;
    if (!split && whole >= division.whole_outputs) return GemmItem{};
    const int output = stage / stages;
    GemmItem item = division.locate(split ? division.whole_outputs + output : whole, member);
    if (split) {
      item.index = division.place(team, output, member);
      item.first_tile = (stage - output * stages) * stage_tiles;
      stage = min(end, (output + 1) * stages);
      item.end_tile = (stage - output * stages) * stage_tiles;
    } else {
      whole += gemm.tiling.teams;
    }
    return item;
  };
#pragma unroll 1
  for (GemmItem item = take(); item.end_tile > 0; item = take()) visit(item);
}

}  // namespace sluice::cuda
