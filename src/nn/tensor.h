#pragma once

#include <functional>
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

// A tensor with a norm that the op which reads it will apply.
struct Normed : Tensor {
  op::RmsNorm norm;

  op::Operand operand() const { return {value, norm}; }
};

// The last op of a block, which is recorded once it is added to the residual stream.
struct Branch {
  std::string label;
  std::variant<op::Linear, op::Moe> op;
};

Tensor operator+(Tensor residual, Branch branch);

using Sublayer = std::function<Branch(const Normed&)>;

// A module's path from "layers" on, or its last part.
std::string label_of(const Weights& module);

// An output of a Linear that holds the results of `shards` side by side.
op::Linear::Output merged_output(Program& program, std::vector<Matrix> shards, Role role);

// The projection that takes a block's result back to the residual stream.
Branch project_back(const Weights& module, Value result, Matrix matrix);

}  // namespace sluice::nn
