#include "nn/tensor.h"

#include <cctype>

#include "base/overloaded.h"

namespace sluice::nn {

Tensor operator+(Tensor residual, Branch branch) {
  std::visit([&](auto& last) { last.residual = residual.value; }, branch.op);
  return evaluate(std::move(branch), Role::residual);
}

Tensor evaluate(Branch branch, Role role) {
  Program& program = *branch.program;
  const Value result = program.add_value(branch.width, role);
  std::visit(Overloaded{[&](op::Linear& linear) { linear.outputs.front().value = result; },
                        [&](auto& other) { other.output = result; }},
             branch.op);
  std::visit([&](auto& last) { program.ops.push_back({std::move(branch.label), std::move(last)}); }, branch.op);
  return {&program, result};
}

Tensor features(Program& program, int first, int width, Role role) {
  return evaluate({&program, width, "features", op::Features{first}}, role);
}

std::string label_of(const Weights& module) {
  const std::string& path = module.path();
  for (size_t dot = path.find('.'); dot != std::string::npos; dot = path.find('.', dot + 1)) {
    if (std::isdigit(static_cast<unsigned char>(path[dot + 1])) != 0) return "layers" + path.substr(dot);
  }
  return path.substr(path.rfind('.') + 1);
}

}  // namespace sluice::nn
