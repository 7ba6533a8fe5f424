#include "backends/cuda/plan/mixture.h"
#include "base/format.h"

namespace sluice::cuda {

bool plan_by_strips(const Mixture& mixture, Scheduler& scheduler) {
  constexpr int kMostRows = 2;
  constexpr double kMostRepeats = 1.2;  // choices for each expert that is reached
  const op::Moe& moe = mixture.moe;
  const Gpu& gpu = scheduler.layout().gpu;
  const int rows = scheduler.bucket().rows();
  const Mixture::Bank shared = mixture.shared.value_or(Mixture::Bank{});
  ExpertStrips up{mixture.routing, false, {mixture.routed.up, mixture.routed.up_biases}, {shared.up, shared.up_biases}};
  ExpertStrips down{
      mixture.routing, true, {mixture.routed.down, mixture.routed.down_biases}, {shared.down, shared.down_biases}};
  const double choices = 1.0 * rows * moe.top_k * mixture.routing.held / moe.routed_experts();
  if (!gpu.hopper || rows > kMostRows || choices > kMostRepeats * expected_experts(moe, rows) ||
      up.shared_bytes() > gpu.shared_bytes_per_block(4) || down.shared_bytes() > gpu.shared_bytes_per_block(2))
    return false;

  const Gemm input = scheduler.gemm_reading(moe.input);
  const Routing routing = mixture.plan_router(input, scheduler);
  const int64_t hidden_elements = int64_t{rows} * routing.choices() * mixture.hidden_width();
  auto* hidden = scheduler.scratch<Bf16>(hidden_elements);
  for (ExpertStrips* job : {&up, &down}) {
    static_cast<Routing&>(*job) = routing;
    job->most_rows = rows;
    job->rows = input.count;
    job->hidden = hidden;
    job->hidden_stride = mixture.hidden_width();
  }
  const auto add = [&](const ExpertStrips& job, const Tally& tally, const std::string& part) {
    scheduler.add(sluice::format("moe_strips[{}]", name_of(job.routed_bank.weights.packing)), job, tally, part);
  };

  up.gated = moe.gated;
  up.activation = moe.activation;
  up.input = input.input;
  up.norm = input.input_norm;
  Tally first = scheduler.tally().reads(moe.input.value).writes(Role::activation, hidden_elements);
  mixture.tally_up(first, true, routing.shared);
  add(up, first, "experts.gate_up");

  Tally second = scheduler.tally().reads(Role::activation, hidden_elements).writes(moe.output);
  mixture.tally_down(second, true, routing.shared);
  if (moe.residual) second.reads(*moe.residual);
  down.residual = moe.residual ? scheduler.address(*moe.residual) : nullptr;
  down.output = scheduler.address(moe.output);
  down.norm = scheduler.staging_of(moe.output, second);
  // Three blocks on one multiprocessor would be late, and keep the next GEMM from it.
  if (rows == 1) down.reserved_bytes = gpu.shared_bytes_per_block(3);
  down.next_turn = scheduler.take_turn();
  add(down, second, "experts.down");
  return true;
}

}  // namespace sluice::cuda
