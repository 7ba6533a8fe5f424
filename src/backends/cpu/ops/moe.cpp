#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/cpu/experts.h"
#include "backends/cpu/planner.h"

namespace sluice::cpu {
namespace {

using Expert = op::Moe::Expert;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Keeps the indices of the highest ranks offered, highest first. It fills up even if ranks are NaN.
class Leaders {
 public:
  Leaders(const float* ranks, int* indices, int room) : ranks_(ranks), indices_(indices), room_(room) {}

  void offer(int first, int count) {
    for (int index = first; index < first + count; ++index) {
      int place = std::min(offered_++, room_);
      for (; place > 0 && ranks_[index] > ranks_[indices_[place - 1]]; --place) {
        if (place < room_) indices_[place] = indices_[place - 1];
      }
      if (place < room_) indices_[place] = index;
    }
  }

 private:
  const float* ranks_;
  int* indices_;
  int room_;
  int offered_ = 0;
};

class Moe {
 public:
  Moe(Planner& planner, const op::Moe& op)
      : op_(op),
        routed_(op.routed_experts()),
        router_(op.scores ? nullptr : planner.pack(op.router)),
        shared_gate_(op.shared_gate ? planner.pack(*op.shared_gate) : nullptr),
        experts_(op, planner.capacity.rows, std::bind_front(&Planner::pack, &planner)),
        scores_stride_(op.scores ? routed_ : routed_ + 1),
        scores_(op.scores ? Buffer<float>{op.scores->id}
                          : planner.buffer<float>(planner.capacity.rows * scores_stride_)),
        workspace_(planner.buffer<std::byte>(experts_.workspace_bytes())),
        weights_(planner.local<float>(round_up(routed_, kBlockCols))),
        ranks_(planner.local<float>(routed_)),
        group_ranks_(planner.local<float>(op.routing.groups)),
        groups_(planner.local<int>(op.routing.top_groups)),
        chosen_(planner.local<int>(op.top_k)) {}

  const Experts& experts() const { return experts_; }
  const PackedMatrix* router() const { return router_; }

  void score(Frame& frame) const {
    frame.gemm.add({frame[op_.input.value], frame.row_count(), norm_of(op_.input)}, shared_gate_ != nullptr ? 2 : 1,
                   [&](int index) {
                     return Gemm::Output{.weight = index == 0 ? router_ : shared_gate_,
                                         .y = frame[scores_] + (index == 0 ? 0 : routed_),
                                         .stride = scores_stride_};
                   });
    frame.gemm.run();
  }

  void route(Frame& frame) const {
    frame.team.run(frame.row_count(), [&](int64_t row, std::byte* scratch) {
      choose(frame.kernels, frame[scores_] + row * scores_stride_,
             Experts::choices(work(frame)) + row * experts_.choices_per_row(), scratch);
    });
    experts_.sort(work(frame), frame.team.lookahead().expected());
    experts_.list_products(work(frame), Experts::Part::expanding, frame.chosen_products);
  }

  void expand(Frame& frame) const {
    experts_.list_products(work(frame), Experts::Part::contracting, frame.chosen_products);
    frame.team.lookahead().expect(frame.chosen_products);
    experts_.expand(work(frame), frame.gemm, frame[op_.input.value], norm_of(op_.input));
  }
  void contract(Frame& frame) const { experts_.contract(work(frame), frame.gemm); }

  void combine(Frame& frame) const {
    experts_.combine(work(frame), frame.kernels, frame.team, frame[op_.residual], frame[op_.output]);
  }

 private:
  Experts::Work work(Frame& frame) const { return {frame.row_count(), frame[workspace_]}; }

  void weigh(const Kernels& kernels, const float* scores, float* weights) const {
    if (op_.routing.sigmoid) return static_cast<void>(std::transform(scores, scores + routed_, weights, sigmoid));
    const int padded = round_up(routed_, kBlockCols);
    std::fill(std::copy_n(scores, routed_, weights), weights + padded, -std::numeric_limits<float>::infinity());
    const double total = kernels.exponentiate(weights, kernels.largest(weights, padded), 1, padded, weights);
    kernels.scale(weights, static_cast<float>(1 / total), routed_, weights);
  }

  // Weights may round to the same float where scores do not, so these rank the experts where they can.
  const float* rank(const float* scores, const float* weights, float* ranks) const {
    const op::Moe::Routing& routing = op_.routing;
    if (routing.bias.empty()) return routing.groups == 1 || routing.group_best == 1 ? scores : weights;
    std::transform(routing.bias.begin(), routing.bias.end(), weights, ranks, std::plus{});
    return ranks;
  }

  // In ascending order.
  std::span<const int> open_groups(const float* ranks, std::byte* scratch) const {
    const op::Moe::Routing& routing = op_.routing;
    const int size = routed_ / routing.groups;
    for (int group = 0; routing.groups > 1 && group < routing.groups; ++group) {
      std::array<int, 2> best{};
      const int count = std::min(routing.group_best, size);
      Leaders(ranks, best.data(), count).offer(group * size, size);
      group_ranks_.in(scratch)[group] = ranks[best[0]] + (count > 1 ? ranks[best[1]] : 0);
    }
    const std::span<int> open(groups_.in(scratch), routing.top_groups);
    Leaders(group_ranks_.in(scratch), open.data(), routing.top_groups).offer(0, routing.groups);
    std::ranges::sort(open);
    return open;
  }

  void choose(const Kernels& kernels, const float* scores, Experts::Choice* choices, std::byte* scratch) const {
    float* weights = weights_.in(scratch);
    weigh(kernels, scores, weights);
    const float* ranks = rank(scores, weights, ranks_.in(scratch));
    const std::span<int> chosen(chosen_.in(scratch), op_.top_k);
    Leaders leaders(ranks, chosen.data(), op_.top_k);
    const int size = routed_ / op_.routing.groups;
    for (const int group : open_groups(ranks, scratch)) leaders.offer(group * size, size);

    float total = 0;
    for (const int expert : chosen) total += weights[expert];
    const int own = static_cast<int>(op_.experts.size());
    for (const int expert : chosen) {
      const int index = expert - op_.first_expert;
      *choices++ = {index < own ? index : -1, weights[expert] / (op_.renormalise && total > 0 ? total : 1)};
    }
    if (op_.shared) *choices = {own, shared_gate_ != nullptr ? sigmoid(scores[routed_]) : 1};
  }

  const op::Moe& op_;
  int routed_;
  const PackedMatrix* router_;
  const PackedMatrix* shared_gate_;
  Experts experts_;
  int64_t scores_stride_;
  Buffer<float> scores_;  // of each routed expert, then of the shared one
  Buffer<std::byte> workspace_;
  Local<float> weights_, ranks_, group_ranks_;
  Local<int> groups_, chosen_;
};

std::string expert_kernel(std::string_view kernel, const op::Moe& moe, Matrix Expert::*part) {
  std::vector<const Matrix*> matrices{&(moe.experts.front().*part)};
  if (moe.shared) matrices.push_back(&((*moe.shared).*part));
  return with_formats(kernel, matrices);
}

void tally_experts(Tally& tally, const op::Moe& moe, Matrix Expert::*part) {
  tally.multiplies(moe, part);
  if (moe.shared) tally.multiplies((*moe.shared).*part);
}

}  // namespace

void plan_op(Planner& planner, const Op& /*op*/, const op::Moe& moe) {
  const auto planned = std::make_shared<const Moe>(planner, moe);
  const int64_t scores = moe.routed_experts();
  const int64_t activations = planned->experts().activation_width();
  const int64_t results = planned->experts().result_width();
  if (!moe.scores) {
    planner.add(
        {.kernel = with_formats("moe_router", {&moe.router}),
         .tally =
             [=, &moe](Tally& tally, const StepShape& shape) {
               tally.reads(moe.input.value).multiplies(moe.router).writes(Role::router_logits, shape.rows() * scores);
               if (moe.shared_gate) tally.multiplies(*moe.shared_gate);
             },
         .run = [planned](Frame& frame) { planned->score(frame); },
         .products = {planned->router()}});
  }
  planner.add({"moe_top_k",
               [=](Tally& tally, const StepShape& shape) { tally.reads(Role::router_logits, shape.rows() * scores); },
               [planned](Frame& frame) { planned->route(frame); }});
  planner.add({expert_kernel(moe.gated ? "moe_swiglu" : "moe_up", moe, &Expert::up),
               [=, &moe](Tally& tally, const StepShape& shape) {
                 tally.reads(moe.input.value).writes(Role::activation, shape.rows() * activations);
                 if (moe.gated) tally_experts(tally, moe, &Expert::gate);
                 tally_experts(tally, moe, &Expert::up);
               },
               [planned](Frame& frame) { planned->expand(frame); }});
  planner.add({expert_kernel("moe_down", moe, &Expert::down),
               [=, &moe](Tally& tally, const StepShape& shape) {
                 tally.reads(Role::activation, shape.rows() * activations);
                 tally_experts(tally.writes(Role::linear_output, shape.rows() * results), moe, &Expert::down);
               },
               [planned](Frame& frame) { planned->contract(frame); }});
  planner.add({"moe_combine",
               [=, &moe](Tally& tally, const StepShape& shape) {
                 tally.reads(Role::linear_output, shape.rows() * results).writes(moe.output);
                 if (moe.residual) tally.reads(*moe.residual);
               },
               [planned](Frame& frame) { planned->combine(frame); }});
}

}  // namespace sluice::cpu
