#include "backends/cuda/plan/mixture.h"

namespace sluice::cuda {
namespace {

// Memory delivers eight stages while the rows are routed. A few less pay where more of them are fetched in vain.
int forecast_stages(const ExpertsPhase& up, double share_chosen) {
  const int stages = share_chosen > 0.75 ? 8 : share_chosen > 0.35 ? 6 : 0;
  return std::min(stages, up.weights.k_tiles / up.stage_tiles);
}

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
  const int hidden_stride = mixture.hidden_width();
  Bf16* hidden = scheduler.scratch<Bf16>(int64_t{groups} * Experts::kGroupRows * hidden_stride);
  // A lone row has too few items for all blocks. Weights are decoded once for each group, so most experts must have
  // only one.
  if (!layout.gpu.hopper || rows == 1 || rows > Experts::kMostRows ||
      (rows > Experts::kGroupRows && rows * moe.top_k > Experts::kGroupRows * moe.routed_experts()))
    return false;

  const Gemm input = scheduler.gemm_reading(moe.input);
  const bool has_router = !moe.scores && mixture.router.packing == Packing::bf16;
  Experts job{has_router ? mixture.routing : mixture.plan_router(input, scheduler)};
  Tally tally = scheduler.tally().reads(moe.input.value);
  job.published = reinterpret_cast<uint32_t*>(layout.split_sums);
  if (has_router) {
    job.logits = reinterpret_cast<float*>(job.published) + Experts::kMostRows * kMaxChoices;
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

  job.table_rows = rows <= Experts::kOverlappedRows ? Experts::kOverlappedRows : Experts::kMostRows;
  job.gated = moe.gated;
  job.activation = moe.activation;
  job.rows = input.count;
  job.input = input.input;
  job.input_norm = input.input_norm;
  job.hidden = hidden;
  job.hidden_stride = hidden_stride;
  job.outputs = scheduler.scratch<Bf16>(int64_t{rows} * job.choices() * mixture.width());
  job.finished = layout.route_counters;
  job.forecast_stages = forecast_stages(job.phases[ExpertsPhase::kUp], expected_experts(moe, rows) / job.held);
  scheduler.add(job, tally);
  mixture.plan_sum({.expert_outputs = job.outputs,
                    .published = job.published,
                    .finished = job.finished,
                    .logits = job.logits,
                    .logit_stride = has_router ? job.stride : 0},
                   scheduler);
  return true;
}

}  // namespace sluice::cuda
