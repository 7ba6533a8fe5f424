#include "backends/cpu/planner.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"

namespace sluice::cpu {

template <typename DrafterOp>
void plan_op(Planner& /*planner*/, const Op& op, const DrafterOp& /*kind*/) {
  fail("{} belongs in a drafter", op.label);
}

Planner::Planner(const Program& program, const Precision& precision, const Capacity& capacity, const Kernels& kernels,
                 int threads)
    : program(program), precision(precision), capacity(capacity), kernels(kernels), threads(threads) {
  for (const ValueInfo& value : program.values) buffer<float>(int64_t{capacity.rows} * value.width);
  const int ops = static_cast<int>(program.ops.size());
  for (; op_index_ < ops; ++op_index_) {
    const Op& op = program.ops[op_index_];
    for (const Value value : outputs_of(op)) {
      lifetimes_[value.id].first = op_index_;
      lifetimes_[value.id].last = program.info(value).kept ? ops : op_index_;
    }
    for (const Value value : inputs_of(op)) lifetimes_[value.id].last = std::max(lifetimes_[value.id].last, op_index_);
    local_bytes_ = 0;
    most_jobs_ =
        std::max(most_jobs_, Gemm::most_jobs(std::ssize(matrices_of(op)), std::max(capacity.rows, capacity.readouts)));
    std::visit([&](const auto& kind) { plan_op(*this, op, kind); }, op.kind);
  }
  arena_ = lay_out(lifetimes_);
  needs_.weights = weights_.bytes();
  needs_.workspace = arena_.bytes + threads * scratch_bytes_;
}

void Planner::add(Stage stage) {
  stage.label = program.ops[op_index_].label;
  stages_.push_back(std::move(stage));
}

void Planner::add_whole(std::string_view kernel, std::function<void(Frame&)> run) {
  const Op& op = program.ops[op_index_];
  add({with_formats(kernel, matrices_of(op)), [&op](Tally& tally, const StepShape&) { tally.runs(op); },
       std::move(run)});
}

const PackedMatrix* Planner::pack(const Matrix& matrix) {
  scratch_bytes_ = std::max(scratch_bytes_, Gemm::scratch_bytes(matrix.cols));
  return weights_.add(matrix);
}

const PackedMatrix* Planner::pack_head(const Matrix& matrix) {
  return matrix.name == weights_.first().source->name ? &weights_.first() : pack(matrix);
}

Buffer<float> Planner::rotations(const std::vector<float>& frequencies) {
  for (const auto& [known, table] : rotations_) {
    if (*known != frequencies) continue;
    lifetimes_[table.id].last = op_index_;
    return table;
  }
  const int64_t pairs = std::ssize(frequencies);
  const Buffer<float> table = buffer<float>(2 * pairs * capacity.rows);
  rotations_.emplace_back(&frequencies, table);
  add({"rotations", [](Tally&, const StepShape&) {},
       [&frequencies, table, pairs](Frame& frame) {
         frame.team.run(frame.row_count(), [&](int row, std::byte* /*scratch*/) {
           float* cosines = frame[table] + 2 * pairs * row;
           for (int j = 0; j < pairs; ++j) {
             const double angle = static_cast<double>(frame.rows[row].position) * frequencies[j];
             cosines[j] = static_cast<float>(std::cos(angle));
             cosines[pairs + j] = static_cast<float>(std::sin(angle));
           }
         });
       }});
  return table;
}

Plan Planner::describe(const StepShape& shape) const {
  Plan plan{.shape = shape, .precision = precision, .arena_bytes = arena_.bytes};
  for (const Stage& stage : stages_) {
    if (!stage.runs_in(shape)) continue;
    Tally tally(program, precision, shape);
    stage.tally(tally, shape);
    plan.launches.push_back(tally.launch(stage.kernel, stage.label));
  }
  return plan;
}

std::string with_formats(std::string_view kernel, const std::vector<const Matrix*>& matrices) {
  std::vector<std::string> names;
  for (const Matrix* matrix : matrices) {
    if (std::ranges::find(names, name_of(matrix->format)) == names.end()) names.emplace_back(name_of(matrix->format));
  }
  return names.empty() ? std::string(kernel) : format("{}[{}]", kernel, join(names, "+"));
}

}  // namespace sluice::cpu
