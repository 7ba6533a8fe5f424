#include <cmath>

#include "backends/cuda/plan/scheduler.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

using Expert = op::Moe::Expert;

// Experts of one shape and format.
struct Bank {
  PackedMatrix gate_up, down;
  const Expert* first = nullptr;

  bool takes_fp8(const Scheduler& scheduler) const {
    // Until an expert has some tens of rows, memory is the limit.
    return scheduler.bucket().rows() >= 2 * gate_up.count && scheduler.multiplies_in_fp8(first->gate, gate_up) &&
           scheduler.multiplies_in_fp8(first->down, down);
  }
};

Bank pack_bank(const std::vector<const Expert*>& experts, DeviceMemory& memory) {
  std::vector<DeviceMemory::Sources> gate_up, down;
  for (const Expert* expert : experts) {
    gate_up.push_back({&expert->gate, &expert->up});
    down.push_back({&expert->down});
  }
  return {memory.pack(gate_up, {.interleave = true}), memory.pack(down, {}), experts.front()};
}

bool alike(const Expert& a, const Expert& b) {
  return a.gate.rows == b.gate.rows && a.gate.format == b.gate.format && a.up.format == b.up.format &&
         a.down.format == b.down.format;
}

class MoePlanner {
 public:
  MoePlanner(const op::Moe& moe, DeviceMemory& memory)
      : moe_(moe),
        width_(moe.router.cols),
        choices_(moe.top_k + (moe.shared ? 1 : 0)),
        shared_grouped_(moe.shared && alike(*moe.shared, moe.experts.front())) {
    DeviceMemory::Sources router{&moe.router};
    if (moe.shared_gate) router.push_back(&*moe.shared_gate);
    router_ = memory.pack({router}, {});

    std::vector<const Expert*> experts;
    for (const Expert& expert : moe.experts) experts.push_back(&expert);
    if (shared_grouped_) experts.push_back(&*moe.shared);
    routed_ = pack_bank(experts, memory);
    if (moe.shared && !shared_grouped_) shared_ = pack_bank({&*moe.shared}, memory);
  }

  void operator()(Scheduler& scheduler) const {
    const int rows = scheduler.bucket().rows();
    const Gemm input = scheduler.gemm_reading(moe_.input);
    const Route route = plan_routing(input, scheduler);
    Bf16* outputs = scheduler.scratch<Bf16>(int64_t{rows} * choices_ * width_);

    Gemm grouped = input;
    grouped.gather = route.gather;
    grouped.groups = route.groups;
    grouped.count = route.group_count;
    grouped.just_routed = true;
    grouped.packs_inputs = rows <= kMostPackedRows;
    const int tokens = route.group_tokens;
    const double experts = expected_experts(moe_, rows), per_expert = rows * moe_.top_k / experts;
    const double groups = experts * std::ceil(per_expert / tokens) + (shared_grouped_ ? ceil_div(rows, tokens) : 0);
    plan_bank(routed_, grouped,
              {.rows = rows * choices_, .group_tokens = tokens, .groups = static_cast<int>(std::lround(groups))},
              outputs, scheduler);
    if (shared_) plan_bank(*shared_, input, {.rows = rows}, outputs, scheduler);

    Tally tally = scheduler.tally()
                      .reads(Role::linear_output, int64_t{scheduler.shape().rows()} * choices_ * width_)
                      .writes(moe_.output);
    if (moe_.residual) tally.reads(*moe_.residual);
    const Combine combine{.step = scheduler.step(),
                          .rows = rows,
                          .width = width_,
                          .choices_per_row = choices_,
                          .choices = route.choices,
                          .starts = route.starts,
                          .expert_outputs = outputs,
                          .residual = moe_.residual ? scheduler.address(*moe_.residual) : nullptr,
                          .output = scheduler.address(moe_.output),
                          .norm = scheduler.staging_of(moe_.output, tally)};
    scheduler.add("moe_combine", combine, tally);
  }

 private:
  Route plan_routing(Gemm gemm, Scheduler& scheduler) const {
    const int rows = scheduler.bucket().rows(), experts = moe_.router.rows, stride = router_.strips * kStripRows;
    const int64_t places = int64_t{rows} * choices_, logit_count = int64_t{scheduler.shape().rows()} * experts;
    auto* logits = scheduler.scratch<float>(int64_t{rows} * stride);
    gemm.segments[0] = {
        .output = reinterpret_cast<std::byte*>(logits), .width = stride, .stride = stride, .wide = true};
    Tally tally =
        scheduler.tally().reads(moe_.input.value).multiplies(moe_.router).writes(Role::router_logits, logit_count);
    if (moe_.shared_gate) tally.multiplies(*moe_.shared_gate);
    scheduler.add(gemm, {{router_}, rows}, tally, "router");

    const Route route{
        .step = scheduler.step(),
        .rows = rows,
        .logits = logits,
        .stride = stride,
        .experts = experts,
        .top_k = moe_.top_k,
        .renormalise = moe_.renormalise,
        .shared = moe_.shared.has_value(),
        .shared_gated = moe_.shared_gate.has_value(),
        .shared_grouped = shared_grouped_,
        .group_tokens = expert_group_tokens(scheduler.layout().gpu, rows, 1.0 * rows * moe_.top_k / experts,
                                            routed_.takes_fp8(scheduler)),
        .choices = scheduler.scratch<Choice>(places),
        .gather = scheduler.scratch<int>(int64_t{rows} * (experts + 1)),
        .starts = scheduler.scratch<int>(experts + 1),
        .groups = scheduler.scratch<TokenGroup>(places),
        .group_count = scheduler.scratch<int>(1),
        .counters = scheduler.layout().route_counters};
    scheduler.add("moe_route", route, scheduler.tally().reads(Role::router_logits, logit_count));
    return route;
  }

  // `first` reads the input. Without groups, the bank is the shared expert.
  void plan_bank(const Bank& bank, Gemm first, GemmProblem problem, Bf16* outputs, Scheduler& scheduler) const {
    const bool routed = first.groups != nullptr, shared = !routed || shared_grouped_;
    const int64_t live = int64_t{scheduler.shape().rows()} * ((routed ? moe_.top_k : 0) + (shared ? 1 : 0));
    const auto multiplies = [&](Tally& tally, Matrix Expert::*part) {
      if (routed) tally.multiplies(moe_, part);
      if (shared) tally.multiplies((*moe_.shared).*part);
    };
    const std::string name = routed ? "experts" : "shared";
    const int width = bank.first->gate.rows;
    problem.fp8 = bank.takes_fp8(scheduler);
    auto* hidden = scheduler.scratch<Bf16>(int64_t{problem.rows} * width);

    first.swiglu = true;
    first.segments[0] = {.output = reinterpret_cast<std::byte*>(hidden), .width = width, .stride = width};
    problem.segments = {bank.gate_up};
    Tally tally = scheduler.tally().reads(moe_.input.value).writes(Role::activation, live * width);
    multiplies(tally, &Expert::gate);
    multiplies(tally, &Expert::up);
    scheduler.add(first, problem, tally, name + ".gate_up");

    Gemm second{.input = hidden, .count = first.count, .groups = first.groups};
    second.segments[0] = {.output = reinterpret_cast<std::byte*>(outputs), .width = width_, .stride = width_};
    problem.segments = {bank.down};
    Tally down = scheduler.tally().reads(Role::activation, live * width).writes(Role::linear_output, live * width_);
    multiplies(down, &Expert::down);
    scheduler.add(second, problem, down, name + ".down");
  }

  const op::Moe& moe_;
  int width_;
  int choices_;
  bool shared_grouped_;
  PackedMatrix router_;
  Bank routed_;
  std::optional<Bank> shared_;  // unless it runs with the others
};

}  // namespace

OpPlanner place(const op::Moe& moe, Layout& layout) {
  if (moe.experts.size() > kMaxExperts || moe.top_k >= kMaxChoices) {
    fail("the GPU kernels choose up to {} of {} experts, not {} of {}; use --device cpu", kMaxChoices - 1, kMaxExperts,
         moe.top_k, moe.experts.size());
  }
  return MoePlanner(moe, layout.memory);
}

}  // namespace sluice::cuda
