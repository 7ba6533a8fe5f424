#include "backends/cuda/plan/scheduler.h"

#include <algorithm>
#include <utility>

namespace sluice::cuda {

namespace {

int squares_stride(const Bucket& bucket) { return bucket.rows() <= kSpreadRows ? kSpreadStride : 1; }
int64_t squares_of_norm(const Bucket& bucket) { return int64_t{bucket.rows()} * squares_stride(bucket); }

}  // namespace

Scheduler::Scheduler(const Layout& layout, const StepShape& shape)
    : layout_(layout),
      schedule_{
          .plan = {.shape = shape, .precision = layout.precision},
          .step = StepLayout(layout.gpu, Bucket::of(layout.program, shape), layout.capacity.slots, layout.step_needs)},
      scratch_(layout.scratch) {
  enter_model();
  schedule_.kernels.emplace_back(
      BeginStep{.step = layout.step,
                .step_bytes = schedule_.step.copied_bytes(),
                .sequences = schedule_.step.max_sequences(),
                .log_entries = gdn_log_entries(layout.capacity.drafts),
                .cursors = layout.cursors,
                .runs = layout.runs,
                .squares = layout.squares,
                .square_count = bucket_.passes * squares_of_pass() + layout.model_norms * squares_of_norm(bucket_)});
  schedule_.plan.launches.push_back(tally().launch("begin_step", "step"));
}

// Each pass has sums of squares of its own, since they are zeroed once a step.
int64_t Scheduler::squares_of_pass() const {
  return layout_.pass_norms * squares_of_norm(schedule_.step.bucket().pass());
}

void Scheduler::enter_pass(int pass) {
  drafting_ = true;
  shape_ = pass_shapes(layout_.program, schedule_.plan.shape)[pass];
  bucket_ = schedule_.step.bucket().pass();
  step_ = schedule_.step.pass_view(layout_.step, pass);
  step_.runs = layout_.runs;
  squares_ = layout_.squares + pass * squares_of_pass();
}

void Scheduler::enter_model() {
  drafting_ = false;
  shape_ = schedule_.plan.shape;
  bucket_ = schedule_.step.bucket();
  step_ = schedule_.step.view(layout_.step);
  step_.runs = layout_.runs;
  squares_ = layout_.squares + bucket_.passes * squares_of_pass();
}

void Scheduler::begin(const Op& op) {
  op_ = &op;
  scratch_ = Bump(layout_.scratch);
}

Schedule Scheduler::finish() {
  schedule_.plan.arena_bytes = layout_.value_bytes + schedule_.scratch_bytes;
  return std::move(schedule_);
}

Staging Scheduler::staging_of(const Layout::NormSite& site) const {
  Staging staging = site.staging;
  staging.squares_stride = squares_stride(bucket_);
  staging.squares = squares_ + site.index * squares_of_norm(bucket_);
  return staging;
}

Staging Scheduler::staging_of(Value value, Tally& tally) const {
  const auto found = layout_.producer_norms.find(value.id);
  if (found == layout_.producer_norms.end()) return {};
  tally.writes(Role::linear_input, int64_t{shape().rows()} * layout_.program.info(value).width);
  return staging_of(*found->second);
}

Gemm Scheduler::gemm_reading(const op::Operand& operand) {
  Gemm gemm{.input = layout_.address(operand.value), .count = &step_.counts->rows};
  if (!operand.norm) return gemm;
  const Layout::NormSite& site = layout_.norms.at(&operand);
  gemm.input_norm = staging_of(site);
  if (!site.by_producer) {
    const int width = layout_.program.info(operand.value).width;
    add("stage_norm", Stage{step_, bucket_.rows(), width, gemm.input, gemm.input_norm},
        tally().reads(operand.value).writes(Role::linear_input, int64_t{shape().rows()} * width));
  }
  gemm.input = gemm.input_norm.scaled;
  return gemm;
}

void Scheduler::add(const std::string& name, const Kernel& kernel, const Tally& tally, const std::string& part) {
  schedule_.kernels.push_back(kernel);
  schedule_.plan.launches.push_back(tally.launch(name, part.empty() ? op_->label : op_->label + "." + part));
}

void Scheduler::add_rowwise(const std::string& name, Norm kernel, const Tally& tally) {
  kernel.count = &step_.counts->rows;
  kernel.rows = bucket_.rows();
  add(name, kernel, tally);
}

}  // namespace sluice::cuda
