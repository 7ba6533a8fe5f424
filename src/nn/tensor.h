#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/weights.h"
#include "runtime/program.h"

// Blocks compute nothing: calling one reads its weights and records ops. The three types here let a model write
// x = x + block(norm(x)) while neither the norm nor the sum becomes an op of its own.
namespace sluice::nn {

// A value of the program that is being recorded.
struct Tensor {
  Program* program = nullptr;
  Value value;

  int width() const { return program->info(value).width; }
};

// A tensor with the norm, if any, that the op which reads it will apply.
struct Normed : Tensor {
  std::optional<op::RmsNorm> norm;

  op::Operand operand() const { return {value, norm}; }
};

// The last op of a block, which is recorded once it is added to the residual stream.
struct Branch {
  Program* program = nullptr;
  int width = 0;
  std::string label;
  std::variant<op::Linear, op::Moe, op::Norm, op::Embed, op::Features> op;
};

Tensor operator+(Tensor residual, Branch branch);

// Records a branch that is added to nothing.
Tensor evaluate(Branch branch, Role role = Role::linear_output);

// The columns from `first` on of the rows' Step::Features.
Tensor features(Program& program, int first, int width, Role role);

using Sublayer = std::function<Branch(const Normed&)>;

// "layers." and a module's path from its first number on, or else its last part.
std::string label_of(const Weights& module);

}  // namespace sluice::nn
