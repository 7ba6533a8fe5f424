#include "nn/tensor.h"

#include "base/overloaded.h"

namespace sluice::nn {

Tensor operator+(Tensor residual, Branch branch) {
  Program& program = *residual.program;
  const Value sum = program.add_value(residual.width(), Role::residual);
  std::visit(Overloaded{[&](op::Linear& linear) { linear.outputs.front().value = sum; },
                        [&](op::Moe& moe) { moe.output = sum; }},
             branch.op);
  std::visit(
      [&](auto& last) {
        last.residual = residual.value;
        program.ops.push_back({std::move(branch.label), std::move(last)});
      },
      branch.op);
  return {&program, sum};
}

std::string label_of(const Weights& module) {
  const std::string& path = module.path();
  const size_t layers = path.find("layers.");
  return path.substr(layers == std::string::npos ? path.rfind('.') + 1 : layers);
}

op::Linear::Output merged_output(Program& program, std::vector<Matrix> shards, Role role) {
  int width = 0;
  for (const Matrix& shard : shards) width += shard.rows;
  return {std::move(shards), program.add_value(width, role)};
}

Branch project_back(const Weights& module, Value result, Matrix matrix) {
  return {label_of(module), op::Linear{.input = {result}, .outputs = {{.shards = {std::move(matrix)}}}}};
}

}  // namespace sluice::nn
