#include "backends/cpu/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/format.h"

namespace sluice::cpu {

Planner::Planner(const Program& program, const Precision& precision, const Capacity& capacity, const Kernels& kernels,
                 int threads)
    : program(program), precision(precision), capacity(capacity), kernels(kernels), threads(threads) {
  constexpr int kNever = std::numeric_limits<int>::max();
  for (const ValueInfo& value : program.values) {
    lifetimes_.push_back(
        {int64_t{capacity.rows} * value.width * int64_t{sizeof(float)}, kNever, value.kept ? kNever : 0});
  }
  if (program.drafter) plan(program.drafter->pass, Phase::draft);
  plan(program.ops, Phase::model);
  if (program.drafter) plan(program.drafter->upkeep, Phase::upkeep);
  for (int64_t i = std::ssize(stages_) - 1; i > 0; --i) {
    stages_[i - 1].next_products = stages_[i].products.empty() ? stages_[i].next_products : &stages_[i].products;
  }
  arena_ = lay_out(lifetimes_);
  needs_.weights = weights_.bytes();
  needs_.workspace = arena_.bytes + threads * scratch_bytes_;
}

void Planner::plan(const std::vector<Op>& ops, Phase phase) {
  phase_ = phase;
  rotations_.clear();
  for (const Op& op : ops) {
    op_ = &op;
    // A pass may read a value before it writes it, so any use can be the first.
    for (const std::vector<Value>& values : {inputs_of(op), outputs_of(op)}) {
      for (const Value value : values) {
        Lifetime& lifetime = lifetimes_[value.id];
        lifetime = {lifetime.bytes, std::min(lifetime.first, op_index_), std::max(lifetime.last, op_index_)};
      }
    }
    local_bytes_ = 0;
    expect_products(std::ssize(matrices_of(op)));
    std::visit([&](const auto& kind) { plan_op(*this, op, kind); }, op.kind);
    ++op_index_;
  }
}

void Planner::add(Stage stage) {
  stage.label = op_->label;
  stage.phase = stage.samples && phase_ == Phase::model ? Phase::sampling : phase_;
  stages_.push_back(std::move(stage));
}

void Planner::add_whole(std::string_view kernel, std::function<void(Frame&)> run,
                        std::vector<const PackedMatrix*> products) {
  const Op& op = *op_;
  add({.kernel = with_formats(kernel, matrices_of(op)),
       .tally = [&op](Tally& tally, const StepShape&) { tally.runs(op); },
       .run = std::move(run),
       .products = std::move(products)});
}

const PackedMatrix* Planner::pack(const Matrix& matrix, const PackedMatrix* gate) {
  scratch_bytes_ = std::max(scratch_bytes_, Gemm::scratch_bytes(matrix.cols));
  const PackedMatrix*& packed = packed_[matrix.name];
  if (packed == nullptr) packed = weights_.add(matrix, gate);
  return packed;
}

void Planner::expect_products(int64_t count) {
  most_jobs_ = std::max(most_jobs_, Gemm::most_jobs(count, std::max(capacity.rows, capacity.readouts)));
}

CachePart Planner::part(const void* owner, int64_t& used, int64_t bytes) {
  if (!parts_.contains(owner)) parts_[owner] = {take<std::byte>(used, bytes).offset};
  return parts_[owner];
}

std::optional<CachePart> Planner::accepted_drafts_if_used() const {
  const auto found = parts_.find(&capacity);
  return found == parts_.end() ? std::nullopt : std::optional(found->second);
}

Buffer<float> Planner::rotations(const Rotary& rotary) {
  if (rotary.frequencies.empty()) return {};
  for (const auto& [known, table] : rotations_) {
    if (known != rotary) continue;
    lifetimes_[table.id].last = op_index_;
    return table;
  }
  const int64_t pairs = std::ssize(rotary.frequencies);
  const Buffer<float> table = buffer<float>(2 * pairs * capacity.rows);
  rotations_.emplace_back(rotary, table);
  add({"rotations", [](Tally&, const StepShape&) {},
       [rotary, table, pairs](Frame& frame) {
         frame.team.run(frame.row_count(), [&](int row, std::byte* /*scratch*/) {
           float* cosines = frame[table] + 2 * pairs * row;
           for (int j = 0; j < pairs; ++j) {
             const double shift = rotary.axes.empty() ? 0 : frame.rows[row].shift[rotary.axes[j]];
             const double angle = (frame.rows[row].position + shift) * rotary.frequencies[j];
             cosines[j] = static_cast<float>(rotary.gain * std::cos(angle));
             cosines[pairs + j] = static_cast<float>(rotary.gain * std::sin(angle));
           }
         });
       }});
  return table;
}

Plan Planner::describe(const StepShape& shape) const {
  Plan plan{.shape = shape, .precision = precision, .arena_bytes = arena_.bytes};
  const auto add_phase = [&](Phase phase, const StepShape& rows) {
    for (const Stage& stage : stages_) {
      if (!stage.runs_in(phase, rows.readouts)) continue;
      Tally tally(program, precision, rows);
      stage.tally(tally, rows);
      plan.launches.push_back(tally.launch(stage.kernel, stage.label));
    }
  };
  for (const StepShape& pass : pass_shapes(program, shape)) add_phase(Phase::draft, pass);
  for (const Phase phase : {Phase::model, Phase::sampling, Phase::upkeep}) add_phase(phase, shape);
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
