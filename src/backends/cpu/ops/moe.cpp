#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/planner.h"

namespace sluice::cpu {
namespace {

using Expert = op::Moe::Expert;

// One of the experts that a row goes through.
struct Choice {
  int expert = 0;
  float weight = 0;
  int place = 0;  // among all choices, sorted by expert
};

// The shared expert is one more, which every row chooses.
class Moe {
 public:
  Moe(Planner& planner, const op::Moe& op)
      : op_(op),
        routed_(static_cast<int>(op.experts.size())),
        choices_per_row_(op.top_k + (op.shared ? 1 : 0)),
        hidden_(planner.program.info(op.output).width),
        routed_width_(op.experts.front().gate.rows),
        router_(planner.pack(op.router)),
        shared_gate_(op.shared_gate ? planner.pack(*op.shared_gate) : nullptr) {
    const auto add = [&](const Expert& expert) {
      experts_.push_back({planner.pack(expert.gate), planner.pack(expert.up), planner.pack(expert.down)});
    };
    std::ranges::for_each(op.experts, add);
    if (op.shared) add(*op.shared);

    const int64_t rows = planner.capacity.rows;
    scores_ = planner.buffer<float>(rows * (routed_ + 1));
    choices_ = planner.buffer<Choice>(rows * choices_per_row_);
    starts_ = planner.buffer<int>(std::ssize(experts_) + 1);
    sorted_rows_ = planner.buffer<int>(rows * choices_per_row_);
    activations_ = planner.buffer<float>(rows * activation_width());
    results_ = planner.buffer<float>(rows * result_width());
  }

  // Floats for each row of a step.
  int64_t activation_width() const { return op_.top_k * routed_width_ + (op_.shared ? op_.shared->gate.rows : 0); }
  int64_t result_width() const { return choices_per_row_ * hidden_; }

  void score(Frame& frame) const {
    frame.gemm.add({frame[op_.input.value], frame.row_count(), norm_of(op_.input)}, shared_gate_ != nullptr ? 2 : 1,
                   [&](int index) {
                     return Gemm::Output{.weight = index == 0 ? router_ : shared_gate_,
                                         .y = frame[scores_] + (index == 0 ? 0 : routed_),
                                         .stride = routed_ + 1};
                   });
    frame.gemm.run();
  }

  void route(Frame& frame) const {
    frame.team.run(frame.row_count(), [&](int64_t row, std::byte* /*scratch*/) {
      choose(frame[scores_] + row * (routed_ + 1), frame[choices_] + row * choices_per_row_);
    });
    // A counting sort, which fills each expert's places from its last, and so leaves `starts` at its first.
    const int count = frame.row_count() * choices_per_row_;
    const std::span<int> starts(frame[starts_], experts_.size() + 1);
    std::ranges::fill(starts, 0);
    for (int i = 0; i < count; ++i) ++starts[frame[choices_][i].expert];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int i = count - 1; i >= 0; --i) {
      Choice& choice = frame[choices_][i];
      choice.place = --starts[choice.expert];
      frame[sorted_rows_][choice.place] = i / choices_per_row_;
    }
  }

  void expand(Frame& frame) const {
    for_each_chosen(frame, [&](const PackedExpert& expert, int64_t first, int rows) {
      frame.gemm.add(
          {frame[op_.input.value], rows, norm_of(op_.input), frame[sorted_rows_] + first},
          {.weight = expert.gate, .up = expert.up, .y = activations(frame, first), .stride = expert.gate->rows()});
    });
    frame.gemm.run();
  }

  void contract(Frame& frame) const {
    for_each_chosen(frame, [&](const PackedExpert& expert, int64_t first, int rows) {
      frame.gemm.add({activations(frame, first), rows},
                     {.weight = expert.down, .y = frame[results_] + first * hidden_, .stride = hidden_});
    });
    frame.gemm.run();
  }

  void combine(Frame& frame) const {
    frame.team.run(frame.row_count(), [&](int row, std::byte* /*scratch*/) {
      float* y = frame[op_.output] + row * hidden_;
      if (op_.residual) {
        std::copy_n(frame[op_.residual] + row * hidden_, hidden_, y);
      } else {
        std::fill_n(y, hidden_, 0.0F);
      }
      for (const Choice& choice : std::span(frame[choices_] + int64_t{row} * choices_per_row_, choices_per_row_)) {
        frame.kernels.add_scaled(frame[results_] + choice.place * hidden_, choice.weight, static_cast<int>(hidden_), y);
      }
    });
  }

 private:
  struct PackedExpert {
    const PackedMatrix *gate, *up, *down;
  };

  // Only the last expert can have another width.
  float* activations(Frame& frame, int64_t first_place) const {
    return frame[activations_] + first_place * routed_width_;
  }

  template <typename Body>
  void for_each_chosen(Frame& frame, const Body& body) const {
    const int* starts = frame[starts_];
    for (size_t i = 0; i < experts_.size(); ++i) {
      if (starts[i] < starts[i + 1]) body(experts_[i], starts[i], starts[i + 1] - starts[i]);
    }
  }

  void choose(const float* scores, Choice* choices) const {
    // An insertion sort that keeps the best top_k, and takes that many distinct experts even if scores are NaN.
    for (int expert = 0; expert < routed_; ++expert) {
      int place = std::min(expert, op_.top_k);
      for (; place > 0 && scores[expert] > scores[choices[place - 1].expert]; --place) {
        if (place < op_.top_k) choices[place] = choices[place - 1];
      }
      if (place < op_.top_k) choices[place].expert = expert;
    }
    const std::span<Choice> chosen(choices, op_.top_k);
    const float largest = scores[chosen.front().expert];
    float total = 0;
    for (Choice& choice : chosen) total += choice.weight = std::exp(scores[choice.expert] - largest);
    if (!op_.renormalise) {
      total = std::accumulate(scores, scores + routed_, 0.0F,
                              [&](float sum, float score) { return sum + std::exp(score - largest); });
    }
    for (Choice& choice : chosen) choice.weight /= total;
    if (op_.shared) choices[op_.top_k] = {routed_, shared_gate_ != nullptr ? 1 / (1 + std::exp(-scores[routed_])) : 1};
  }

  const op::Moe& op_;
  int routed_;
  int choices_per_row_;
  int64_t hidden_;
  int64_t routed_width_;
  const PackedMatrix* router_;
  const PackedMatrix* shared_gate_;
  std::vector<PackedExpert> experts_;
  Buffer<float> scores_;  // of each routed expert, then of the shared one
  Buffer<Choice> choices_;
  Buffer<int> starts_, sorted_rows_;
  Buffer<float> activations_, results_;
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
  const int64_t scores = moe.router.rows;
  planner.add({with_formats("moe_router", {&moe.router}),
               [=, &moe](Tally& tally, const StepShape& shape) {
                 tally.reads(moe.input.value).multiplies(moe.router).writes(Role::router_logits, shape.rows() * scores);
                 if (moe.shared_gate) tally.multiplies(*moe.shared_gate);
               },
               [planned](Frame& frame) { planned->score(frame); }});
  planner.add({"moe_top_k",
               [=](Tally& tally, const StepShape& shape) { tally.reads(Role::router_logits, shape.rows() * scores); },
               [planned](Frame& frame) { planned->route(frame); }});
  planner.add({expert_kernel("moe_swiglu", moe, &Expert::gate),
               [=, &moe](Tally& tally, const StepShape& shape) {
                 tally.reads(moe.input.value).writes(Role::activation, shape.rows() * planned->activation_width());
                 for (const auto part : {&Expert::gate, &Expert::up}) tally_experts(tally, moe, part);
               },
               [planned](Frame& frame) { planned->expand(frame); }});
  planner.add({expert_kernel("moe_down", moe, &Expert::down),
               [=, &moe](Tally& tally, const StepShape& shape) {
                 tally.reads(Role::activation, shape.rows() * planned->activation_width());
                 tally_experts(tally.writes(Role::linear_output, shape.rows() * planned->result_width()), moe,
                               &Expert::down);
               },
               [planned](Frame& frame) { planned->contract(frame); }});
  planner.add({"moe_combine",
               [=, &moe](Tally& tally, const StepShape& shape) {
                 tally.reads(Role::linear_output, shape.rows() * planned->result_width()).writes(moe.output);
                 if (moe.residual) tally.reads(*moe.residual);
               },
               [planned](Frame& frame) { planned->combine(frame); }});
}

}  // namespace sluice::cpu
