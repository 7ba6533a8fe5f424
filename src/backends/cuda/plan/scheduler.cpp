#include "backends/cuda/plan/scheduler.h"

#include <algorithm>
#include <utility>

namespace sluice::cuda {

Scheduler::Scheduler(const Layout& layout, const StepShape& shape)
    : layout_(layout),
      bucket_(bucket_of(shape)),
      schedule_{.plan = {.shape = shape, .precision = layout.precision},
                .step = StepLayout(layout.gpu, bucket_, layout.capacity.slots, layout.attention_blocks)},
      step_(schedule_.step.view(layout.step)),
      scratch_(layout.scratch) {
  schedule_.kernels.emplace_back(
      BeginStep{.step = layout.step,
                .step_bytes = schedule_.step.bytes(),
                .squares = layout.squares,
                .square_count = std::ssize(layout.norms) * bucket_.rows() * squares_stride()});
  schedule_.plan.launches.push_back(tally().launch("begin_step", "step"));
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
  staging.squares_stride = squares_stride();
  staging.squares = layout_.squares + int64_t{site.index} * bucket_.rows() * squares_stride();
  return staging;
}

Staging Scheduler::staging_of(Value value, Tally& tally) const {
  const auto found = layout_.producer_norms.find(value.id);
  if (found == layout_.producer_norms.end()) return {};
  tally.writes(Role::linear_input, int64_t{shape().rows()} * layout_.program.info(value).width);
  return staging_of(*found->second);
}

Gemm Scheduler::gemm_reading(const op::Operand& operand) {
  Gemm gemm{.input = address(operand.value), .count = &step_.counts->rows};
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

}  // namespace sluice::cuda
