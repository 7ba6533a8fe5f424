#include "backends/cuda/plan/mixture.h"

#include <numeric>

#include "base/error.h"

namespace sluice::cuda {
namespace {

using Expert = op::Moe::Expert;

bool alike(const Expert& a, const Expert& b) {
  return a.up.rows == b.up.rows && a.gate.format == b.gate.format && a.up.format == b.up.format &&
         a.down.format == b.down.format;
}

// A common offset changes no choice, and would cost the ranks some of their few bits.
std::vector<float> centred(std::vector<float> biases) {
  const float mean = std::reduce(biases.begin(), biases.end()) / static_cast<float>(biases.size());
  for (float& bias : biases) bias -= mean;
  return biases;
}

}  // namespace

Mixture::Bank Mixture::Bank::operator[](int expert) const {
  const auto of_expert = [&](const float* biases, const PackedMatrix& matrix) {
    return biases != nullptr ? biases + int64_t{expert} * matrix.strips * kStripRows : nullptr;
  };
  return {up[expert], down[expert], of_expert(up_biases, up), of_expert(down_biases, down), first};
}

Mixture::Mixture(const op::Moe& moe, DeviceMemory& memory)
    : moe(moe),
      routing{.experts = moe.routed_experts(),
              .first_held = moe.first_expert,
              .held = static_cast<int>(moe.experts.size()),
              .top_k = moe.top_k,
              .renormalise = moe.renormalise,
              .shared = moe.shared.has_value(),
              .shared_gated = moe.shared_gate.has_value(),
              .sigmoid = moe.routing.sigmoid,
              .groups = moe.routing.groups,
              .top_groups = moe.routing.top_groups,
              .group_best = moe.routing.group_best},
      shared_grouped(moe.shared && alike(*moe.shared, moe.experts.front())) {
  if (!moe.routing.bias.empty()) routing.bias = upload(centred(moe.routing.bias), memory);
  if (!moe.scores) {
    DeviceMemory::Sources rows{&moe.router};
    if (moe.shared_gate) rows.push_back(&*moe.shared_gate);
    router = memory.pack({rows}, {});
    routing.stride = router.strips * kStripRows;
  }

  std::vector<const Expert*> experts;
  for (const Expert& expert : moe.experts) experts.push_back(&expert);
  if (shared_grouped) experts.push_back(&*moe.shared);
  routed = pack(experts, memory);
  if (moe.shared) shared = shared_grouped ? routed[routing.held] : pack({&*moe.shared}, memory);

  if (moe.experts.front().down_bias.empty()) return;
  std::vector<float> biases;
  for (const Expert& expert : moe.experts) std::ranges::copy(expert.down_bias, std::back_inserter(biases));
  if (moe.shared) std::ranges::copy(moe.shared->down_bias, std::back_inserter(biases));
  routed.down_biases = upload(std::move(biases), memory);
  if (shared) shared->down_biases = routed[routing.held].down_biases;
}

Mixture::Bank Mixture::pack(const std::vector<const Expert*>& experts, DeviceMemory& memory) {
  std::vector<DeviceMemory::Sources> up, down;
  std::vector<float> biases;
  for (const Expert* expert : experts) {
    up.push_back(moe.gated ? DeviceMemory::Sources{&expert->gate, &expert->up} : DeviceMemory::Sources{&expert->up});
    down.push_back({&expert->down});
    for (size_t i = 0; i < expert->up_bias.size(); ++i) {
      if (moe.gated) biases.push_back(expert->gate_bias[i]);
      biases.push_back(expert->up_bias[i]);
    }
  }
  return {.up = memory.pack(up, {.interleave = moe.gated}),
          .down = memory.pack(down, {}),
          .up_biases = biases.empty() ? nullptr : upload(std::move(biases), memory),
          .first = experts.front()};
}

const float* Mixture::upload(std::vector<float> values, DeviceMemory& memory) {
  return memory.floats(*uploaded_.emplace_back(std::make_shared<const std::vector<float>>(std::move(values))));
}

Routing Mixture::plan_router(const Gemm& input, Scheduler& scheduler) const {
  Routing filled = routing;
  if (moe.scores) {
    filled.logits = scheduler.address<float>(*moe.scores);
    filled.stride = scheduler.layout().stride(*moe.scores);
    return filled;
  }
  const int rows = scheduler.bucket().rows();
  filled.logits = scheduler.scratch<float>(int64_t{rows} * routing.stride);
  Gemm gemm = input;
  gemm.segments[0] = {.output = reinterpret_cast<std::byte*>(filled.logits),
                      .width = routing.stride,
                      .stride = routing.stride,
                      .wide = true};
  Tally tally = scheduler.tally().reads(moe.input.value).multiplies(moe.router);
  tally.writes(Role::router_logits, int64_t{scheduler.shape().rows()} * routing.experts);
  if (moe.shared_gate) tally.multiplies(*moe.shared_gate);
  scheduler.add(gemm, {{router}, rows}, tally, "router");
  return filled;
}

void Mixture::tally_up(Tally& tally, bool of_routed, bool of_shared) const {
  for (Matrix Expert::*part : {&Expert::gate, &Expert::up}) {
    if (part == &Expert::gate && !moe.gated) continue;
    if (of_routed) tally.multiplies(moe, part);
    if (of_shared) tally.multiplies((*moe.shared).*part);
  }
}

void Mixture::tally_down(Tally& tally, bool of_routed, bool of_shared) const {
  if (of_routed) tally.multiplies(moe, &Expert::down);
  if (of_shared) tally.multiplies(moe.shared->down);
}

void Mixture::plan_sum(Combine combine, Scheduler& scheduler) const {
  Tally tally = scheduler.tally().writes(moe.output);
  tally.reads(Role::linear_output, int64_t{scheduler.shape().rows()} * routing.choices() * width());
  if (moe.residual) tally.reads(*moe.residual);
  combine.step = scheduler.step();
  combine.rows = scheduler.bucket().rows();
  combine.width = width();
  combine.choices_per_row = routing.choices();
  combine.residual = moe.residual ? scheduler.address(*moe.residual) : nullptr;
  combine.output = scheduler.address(moe.output);
  combine.norm = scheduler.staging_of(moe.output, tally);
  scheduler.add("moe_combine", combine, tally);
}

OpPlanner place(const op::Moe& moe, Layout& layout) {
  if (moe.routed_experts() > kMaxExperts || moe.top_k >= kMaxChoices || moe.routing.groups > kMaxExpertGroups) {
    fail("the GPU kernels choose up to {} of {} experts in {} groups, not {} of {} in {}; use --device cpu",
         kMaxChoices - 1, kMaxExperts, kMaxExpertGroups, moe.top_k, moe.routed_experts(), moe.routing.groups);
  }
  return [mixture = Mixture(moe, layout.memory)](Scheduler& scheduler) {
    if (!plan_by_strips(mixture, scheduler) && !plan_in_one_launch(mixture, scheduler))
      plan_grouped_gemms(mixture, scheduler);
  };
}

}  // namespace sluice::cuda
