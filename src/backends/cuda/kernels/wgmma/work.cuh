#pragma once

#include "backends/cuda/kernels/gemm_work.cuh"

// Who does what in the `wgmma` GEMM. A team is a block, a pair of blocks that share their inputs and take
// neighbouring runs of strips, or a few that split K (GemmTiling::joined). Outputs are dealt to the teams in waves.
// Those of a last, partial wave are laid end to end along K and cut into equal pieces (Stream-K; Osama et al., arXiv
// 2301.03598), which are done first, so that their sums are there when the blocks come to join them.
namespace sluice::cuda {

constexpr int kWhole = -1;

// A GemmItem's `index` is here the place of its sums in Gemm::parts, or kWhole.
class Division : public Deal {
 public:
  // Without `needs_rows` the items may lack their rows, and come sooner.
  __device__ __forceinline__ explicit Division(const Gemm& gemm, bool needs_rows = true)
      : Deal(gemm.deal), gemm_(gemm), count_(needs_rows || !gemm.has_one_group() ? __ldcg(gemm.count) : 0) {
    if (gemm.has_one_group()) return;
    const int groups = gemm.groups ? count_ : dense_groups(gemm, count_);
    static_cast<Deal&>(*this) = of(gemm.tiling, gemm.runs.value() * groups, stages());
  }

  __device__ __forceinline__ int team_size() const { return gemm_.tiling.team_size(); }
  __device__ __forceinline__ int stages() const { return gemm_.stages.value(); }

  // Of a block, or of anything else that is counted team after team.
  __device__ __forceinline__ int team_of(int block) const { return block >> gemm_.tiling.team_bits(); }
  __device__ __forceinline__ int member_of(int block) const { return block & team_size() - 1; }

  // In the stages of the split outputs: where a team's share begins, and whose share holds a stage.
  __device__ __forceinline__ int edge(int team) const { return team * by_split_stages.value() / by_sharers; }
  __device__ __forceinline__ int sharer(int stage) const { return ((stage + 1) * sharers - 1) / by_split_stages; }

  __device__ __forceinline__ int place(int team, int split_output, int member) const {
    return (team + split_output) * team_size() + member;
  }

  // The strips and rows of a team's `member`. One that is left without strips reads the first and stores nothing.
  __device__ __forceinline__ GemmItem locate(unsigned output, int member) const {
    const GemmTiling& tiling = gemm_.tiling;
    GemmItem item{.index = kWhole, .end_tile = gemm_.segments[0].weights.k_tiles};
    unsigned run;
    if (gemm_.groups) {
      const int4 fields = __ldcg(reinterpret_cast<const int4*>(gemm_.groups + output / gemm_.runs));
      item.group = {fields.x, fields.y, fields.z, fields.w};
      run = output % gemm_.runs;
    } else {
      item.group = dense_group(gemm_, count_, output, run);
    }
    if (tiling.paired) run = 2 * run + member;
    if (tiling.joined > 1) {
      item.first_tile = team_of(member * stages()) * tiling.stage_tiles;
      item.end_tile = team_of((member + 1) * stages()) * tiling.stage_tiles;
    }
    if (run >= gemm_.items) return item;
#pragma unroll 1
    while (run >= gemm_.segments[item.segment].items) run -= gemm_.segments[item.segment++].items;
    const GemmSegment& segment = gemm_.segments[item.segment];
    item.first_strip = run * segment.item_strips;
    item.strips = min(segment.item_strips, segment.weights.strips - item.first_strip);
    return item;
  }

 private:
  const Gemm& gemm_;
  int count_;
};

// Calls `visit` with each of this block's items.
template <typename Visit>
__device__ __forceinline__ void for_each_item(const Gemm& gemm, bool needs_rows, uint64_t* stamp, Visit visit) {
  if (gemm.just_routed) await_predecessor(stamp);
  const Division division(gemm, needs_rows);
  const int team = division.team_of(blockIdx.x), member = division.member_of(blockIdx.x);
  const int stages = division.stages(), stage_tiles = gemm.tiling.stage_tiles;
  int stage = team < division.sharers ? division.edge(team) : 0;
  const int end = team < division.sharers ? division.edge(team + 1) : 0;
#pragma unroll 1
  for (int whole = team; stage < end || whole < division.whole_outputs;) {
    const bool split = stage < end;
    const int output = stage / gemm.stages;
    GemmItem item = division.locate(split ? division.whole_outputs + output : whole, member);
    if (split) {
      item.index = division.place(team, output, member);
      item.first_tile = (stage - output * stages) * stage_tiles;
      stage = min(end, (output + 1) * stages);
      item.end_tile = (stage - output * stages) * stage_tiles;
    } else {
      whole += gemm.tiling.teams;
    }
    visit(item);
  }
}

}  // namespace sluice::cuda
