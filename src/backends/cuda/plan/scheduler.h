#pragma once

#include <map>
#include <string>

#include "backends/cuda/plan/gemm_tiling.h"
#include "backends/cuda/plan/layout.h"
#include "runtime/traffic.h"

namespace sluice::cuda {

// With few rows, every block adds to the same few sums of squares at once, so each gets a cache line of its own.
constexpr int kSpreadRows = 128;
constexpr int kSpreadStride = 16;

// What Scheduler::take_counters gives takes the place of one sum of squares, and is zeroed with them.
constexpr int kTurnsPerOp = 5;

// Builds one Schedule, op by op.
class Scheduler {
 public:
  Scheduler(const Layout& layout, const StepShape& shape);

  // The ops that follow run on the rows of one pass of the drafter, or on all of the step's.
  void enter_pass(int pass);
  void enter_model();
  bool drafting() const { return drafting_; }

  void begin(const Op& op);
  Schedule finish();

  // Kernels are chosen for the bucket, and bytes are counted for the shape.
  const StepShape& shape() const { return shape_; }
  const Bucket& bucket() const { return bucket_; }
  const Layout& layout() const { return layout_; }
  const StepLayout& step_layout() const { return schedule_.step; }
  const StepView& step() const { return step_; }
  const Op& op() const { return *op_; }

  Tally tally() const { return tally(shape()); }
  Tally tally(const StepShape& part) const { return {layout_.program, layout_.precision, part}; }
  Tally decode_tally() const {
    return tally({.decode_rows = shape().decode_rows, .context = shape().context, .draft_rows = shape().draft_rows});
  }
  Tally prefill_tally() const { return tally({.prefill_rows = shape().prefill_rows, .context = shape().context}); }

  template <typename T = Bf16>
  T* address(Value value) const {
    return reinterpret_cast<T*>(layout_.values[value.id]);
  }

  bool is_wide(Role role) const { return layout_.precision[role] == DType::f32; }

  // Memory that lasts until the op ends. `count` must not shrink as the bucket grows.
  template <typename T>
  T* scratch(int64_t count) {
    T* start = scratch_.take<T>(count);
    schedule_.scratch_bytes = std::max(schedule_.scratch_bytes, scratch_.size());
    return start;
  }

  // What the producer of `value` must stage, if anything. The extra write is added to `tally`.
  Staging staging_of(Value value, Tally& tally) const;

  // A GEMM over the step's rows that reads `operand`, which is staged first if its producer has not.
  Gemm gemm_reading(const op::Operand& operand);

  // Whether this bucket multiplies `matrix` on the FP8 tensor cores; see GemmProblem::fp8.
  bool multiplies_in_fp8(const Matrix& matrix, const PackedMatrix& packed) const;

  void add(const std::string& name, const Kernel& kernel, const Tally& tally, const std::string& part = "");
  void add_rowwise(const std::string& name, Norm kernel, const Tally& tally);  // over the step's rows
  void add(Gemm gemm, GemmProblem problem, const Tally& tally, const std::string& part = "");
  void add(Experts experts, const Tally& tally);

  // Two words that are zeroed when the step begins.
  unsigned* take_counters();

  // The same, of which the first is Gemm::next_turn for the launch that is added next.
  unsigned* take_turn();
  const unsigned* last_turn() const { return last_turn_; }

 private:
  Staging staging_of(const Layout::NormSite& site) const;
  int64_t squares_of_pass() const;

  const Layout& layout_;
  Schedule schedule_;
  // Of the pass or the model.
  bool drafting_ = false;
  StepShape shape_;
  Bucket bucket_;
  StepView step_{};
  double* squares_ = nullptr;
  const Op* op_ = nullptr;
  Bump scratch_;
  unsigned* last_turn_ = nullptr;
  WgmmaShape warm_{};                               // see GemmProblem
  std::map<std::vector<int>, GemmTiling> tilings_;  // layers repeat
};

}  // namespace sluice::cuda
