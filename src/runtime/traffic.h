#pragma once

#include <string>
#include <vector>

#include "runtime/backend.h"

// What ops read, write and cost. Every back end counts with these, so that their plans can be compared.
namespace sluice {

std::vector<Value> inputs_of(const Op& op);
std::vector<Value> outputs_of(const Op& op);
std::vector<const Matrix*> matrices_of(const Op& op);

// The exact shape of a step. Its context is the mean of the sequences' positions.
StepShape shape_of(const Step& step);

// The drafter's passes in a step of this shape, as if every sequence that decodes wanted the most drafts.
std::vector<StepShape> pass_shapes(const Program& program, const StepShape& shape);

// The model's ops, then the drafter's.
std::vector<const Op*> all_ops(const Program& program);

// How many distinct experts `rows` tokens reach under uniform routing.
double expected_experts(const op::Moe& moe, int rows);

// Weights as the checkpoint stores them, those of one name counted once, and the caches. A back end adds its own needs.
MemoryNeeds stored_bytes(const Program& program, const Precision& precision);

// Adds up one launch: Tally(...).reads(x).multiplies(w).writes(y).launch("gemm", label). All prefill rows count as one
// sequence.
class Tally {
 public:
  Tally(const Program& program, const Precision& precision, const StepShape& shape)
      : program_(program), precision_(precision), shape_(shape) {}

  Tally& reads(Role role, int64_t elements) { return moves(role, elements, false); }
  Tally& writes(Role role, int64_t elements) { return moves(role, elements, true); }
  Tally& reads(Value value) { return reads(program_.info(value).role, elements(value)); }
  Tally& writes(Value value) { return writes(program_.info(value).role, elements(value)); }

  Tally& looks_up(const Matrix& table);
  Tally& multiplies(const Matrix& matrix, int rows);
  Tally& multiplies(const Matrix& matrix) { return multiplies(matrix, shape_.rows()); }
  Tally& multiplies(const op::Moe& moe, Matrix op::Moe::Expert::*part);  // of the routed experts

  Tally& extends_cache(const op::Attention& attention);
  Tally& attends(const op::Attention& attention);
  Tally& extends_cache(const op::LatentAttention& attention);
  Tally& attends(const op::LatentAttention& attention);  // in the absorbed form, without the products with `expand`
  Tally& convolves(const op::GatedDelta& delta);
  Tally& recurs(const op::GatedDelta& delta);  // one read and one write of the state

  // All of an op, with nothing stored between its parts.
  Tally& runs(const Op& op);

  Launch launch(std::string kernel, std::string label) const;

 private:
  Tally& moves(Role role, int64_t elements, bool written);
  Tally& attends(int window, bool causal, int64_t cached, int64_t products);
  int64_t elements(Value value) const { return int64_t{shape_.rows()} * program_.info(value).width; }
  int64_t sequences() const { return shape_.decodes() + (shape_.prefill_rows > 0 ? 1 : 0); }

  const Program& program_;
  Precision precision_;
  StepShape shape_;
  Launch launch_;
};

}  // namespace sluice
