#include <cmath>

#include "backends/cuda/plan/mixture.h"

namespace sluice::cuda {
namespace {

class GroupedPlanner {
 public:
  GroupedPlanner(const Mixture& mixture, Scheduler& scheduler)
      : mixture_(mixture), moe_(mixture.moe), scheduler_(scheduler), rows_(scheduler.bucket().rows()) {}

  void plan() {
    const Gemm input = scheduler_.gemm_reading(moe_.input);
    plan_route(input);
    const int places = rows_ * route_.choices(), tokens = route_.group_tokens;
    outputs_ = scheduler_.scratch<Bf16>(int64_t{places} * mixture_.width());

    Gemm grouped = input;
    grouped.gather = route_.gather;
    grouped.groups = route_.token_groups;
    grouped.count = route_.group_count;
    grouped.just_routed = true;
    grouped.packs_inputs = rows_ <= kMostPackedRows;
    const double experts = expected_experts(moe_, rows_), per_expert = mean_rows() * route_.held / experts;
    const double groups =
        experts * std::ceil(per_expert / tokens) + (mixture_.shared_grouped ? ceil_div(rows_, tokens) : 0);
    plan_bank(mixture_.routed, grouped,
              {.rows = places, .group_tokens = tokens, .groups = std::max(static_cast<int>(std::lround(groups)), 1)});
    if (mixture_.shared && !mixture_.shared_grouped) plan_bank(*mixture_.shared, input, {.rows = rows_});
    mixture_.plan_sum({.expert_outputs = outputs_,
                       .chosen = route_.chosen,
                       .starts = route_.starts,
                       .biases = mixture_.routed.down_biases},
                      scheduler_);
  }

 private:
  double mean_rows() const { return 1.0 * rows_ * moe_.top_k / moe_.routed_experts(); }  // of an expert

  // Until an expert has some tens of rows, memory is the limit.
  bool takes_fp8(const Mixture::Bank& bank) const {
    return rows_ >= 2 * bank.up.count && scheduler_.multiplies_in_fp8(bank.first->up, bank.up) &&
           scheduler_.multiplies_in_fp8(bank.first->down, bank.down);
  }

  void plan_route(const Gemm& input) {
    route_ = {mixture_.plan_router(input, scheduler_), scheduler_.step(), rows_, mixture_.shared_grouped};
    const int64_t places = int64_t{rows_} * route_.choices();
    route_.group_tokens = expert_group_tokens(scheduler_.layout().gpu, rows_, mean_rows(), takes_fp8(mixture_.routed));
    route_.chosen = scheduler_.scratch<Choice>(places);
    route_.gather = scheduler_.scratch<int>(int64_t{rows_} * (route_.held + 1));
    route_.starts = scheduler_.scratch<int>(route_.held + 1);
    route_.token_groups = scheduler_.scratch<TokenGroup>(places);
    route_.group_count = scheduler_.scratch<int>(1);
    route_.counters = scheduler_.layout().route_counters;
    scheduler_.add("moe_route", route_,
                   scheduler_.tally().reads(Role::router_logits, int64_t{scheduler_.shape().rows()} * route_.experts));
  }

  // `first` reads the input. Without groups, the bank is the shared expert.
  void plan_bank(const Mixture::Bank& bank, Gemm first, GemmProblem problem) {
    const bool routed = first.groups != nullptr, shared = !routed || mixture_.shared_grouped;
    const int served = (routed ? moe_.top_k : 0) + (shared ? 1 : 0);
    const int64_t live = int64_t{scheduler_.shape().rows()} * served;
    const std::string name = routed ? "experts" : "shared";
    problem.fp8 = takes_fp8(bank);

    first.swiglu = moe_.gated && moe_.activation == Activation::silu && bank.up_biases == nullptr;
    const int width = bank.width(), written = first.swiglu ? width : bank.up.strips * kStripRows;
    auto* hidden = scheduler_.scratch<Bf16>(int64_t{problem.rows} * written);
    first.segments[0] = {.output = reinterpret_cast<std::byte*>(hidden), .width = written, .stride = written};
    problem.segments = {bank.up};
    Tally up = scheduler_.tally().reads(moe_.input.value).writes(Role::activation, live * written);
    mixture_.tally_up(up, routed, shared);
    scheduler_.add(first, problem, up, name + ".gate_up");

    if (!first.swiglu) {
      const ActivateExperts job{.step = scheduler_.step(),
                                .rows = rows_,
                                .chosen = routed ? route_.chosen : nullptr,
                                .starts = route_.starts,
                                .choices_per_row = route_.choices(),
                                .served = served,
                                .width = width,
                                .gated = moe_.gated,
                                .activation = moe_.activation,
                                .input = hidden,
                                .biases = bank.up_biases,
                                .output = scheduler_.scratch<Bf16>(int64_t{problem.rows} * width)};
      scheduler_.add("moe_activate", job,
                     scheduler_.tally().reads(Role::activation, live * written).writes(Role::activation, live * width),
                     name);
      hidden = job.output;
    }

    Gemm second{.input = hidden, .count = first.count, .groups = first.groups};
    second.segments[0] = {
        .output = reinterpret_cast<std::byte*>(outputs_), .width = mixture_.width(), .stride = mixture_.width()};
    problem.segments = {bank.down};
    Tally down =
        scheduler_.tally().reads(Role::activation, live * width).writes(Role::linear_output, live * mixture_.width());
    mixture_.tally_down(down, routed, shared);
    scheduler_.add(second, problem, down, name + ".down");
  }

  const Mixture& mixture_;
  const op::Moe& moe_;
  Scheduler& scheduler_;
  int rows_;
  Route route_;
  Bf16* outputs_ = nullptr;
};

}  // namespace

void plan_grouped_gemms(const Mixture& mixture, Scheduler& scheduler) { GroupedPlanner(mixture, scheduler).plan(); }

}  // namespace sluice::cuda
