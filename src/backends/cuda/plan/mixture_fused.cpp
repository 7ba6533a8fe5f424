#include "backends/cuda/plan/mixture.h"

namespace sluice::cuda {
namespace {

ExpertsPhase phase_of(const PackedMatrix& weights, const float* biases, int item_strips, int stage_tiles) {
  return {ceil_div(weights.strips, item_strips),
          item_strips,
          stage_tiles,
          item_strips * stage_tiles * tile_bytes(weights.packing),
          weights,
          biases};
}

ExpertsPhase phase_of(const PackedMatrix& weights, const float* biases) {
  return phase_of(weights, biases, Experts::kWarps, Experts::stage_tiles_of(weights.packing));
}

}  // namespace

bool plan_in_one_launch(const Mixture& mixture, Scheduler& scheduler) {
  const op::Moe& moe = mixture.moe;
  const Layout& layout = scheduler.layout();
  const int rows = scheduler.bucket().rows();
  // Taken in any case, since no step may need more scratch than the largest.
  const int places = std::min(rows, Experts::kMostRows) * mixture.routing.choices();
  const int groups = std::min(places, mixture.routing.held + 1) + ceil_div(places, Experts::kGroupRows);
  const int hidden_stride = std::max(mixture.routed.width(), mixture.shared ? mixture.shared->width() : 0);
  Bf16* hidden = scheduler.scratch<Bf16>(int64_t{groups} * Experts::kGroupRows * hidden_stride);
  // A lone row has too few items for all blocks. Weights are decoded once for each group, so most experts must have
  // only one.
  if (!layout.gpu.hopper || rows < 2 || rows > Experts::kMostRows ||
      (rows > Experts::kGroupRows && rows * moe.top_k > Experts::kGroupRows * moe.routed_experts()))
    return false;

  const Gemm input = scheduler.gemm_reading(moe.input);
  const bool has_router = !moe.scores && mixture.router.packing == Packing::bf16;
  Experts job{has_router ? mixture.routing : mixture.plan_router(input, scheduler)};
  Tally tally = scheduler.tally().reads(moe.input.value);
  if (has_router) {
    job.logits = reinterpret_cast<float*>(layout.split_sums);
    job.phases[ExpertsPhase::kRouter] = phase_of(mixture.router, nullptr, 1, Experts::kWarps);
    tally.multiplies(moe.router);
    if (moe.shared_gate) tally.multiplies(*moe.shared_gate);
  }
  const auto add_bank = [&](const Mixture::Bank& bank, ExpertsPhase::Kind up, ExpertsPhase::Kind down) {
    job.phases[up] = phase_of(bank.up, bank.up_biases);
    job.phases[down] = phase_of(bank.down, bank.down_biases);
  };
  add_bank(mixture.routed, ExpertsPhase::kUp, ExpertsPhase::kDown);
  if (mixture.shared) add_bank(*mixture.shared, ExpertsPhase::kSharedUp, ExpertsPhase::kSharedDown);
  mixture.tally_up(tally, true, job.shared);
  mixture.tally_down(tally, true, job.shared);
  tally.writes(Role::linear_output, int64_t{scheduler.shape().rows()} * job.choices() * mixture.width());

  job.gated = moe.gated;
  job.activation = moe.activation;
  job.rows = input.count;
  job.input = input.input;
  job.input_norm = input.input_norm;
  job.hidden = hidden;
  job.hidden_stride = hidden_stride;
  job.outputs = scheduler.scratch<Bf16>(int64_t{rows} * job.choices() * mixture.width());
  job.finished = layout.route_counters;
  scheduler.add(job, tally);
  mixture.plan_sum({.expert_outputs = job.outputs,
                    .finished = job.finished,
                    .logits = job.logits,
                    .logit_stride = has_router ? job.stride : 0},
                   scheduler);
  return true;
}

}  // namespace sluice::cuda
