#include "nn/gated_delta_net.h"

#include <cmath>

namespace sluice::nn {

GatedDeltaNet::Options GatedDeltaNet::Options::from(const Config& config) {
  config.choice("output_gate_type", {"swish", "silu"});
  const op::GatedDelta::Shape shape{.key_heads = config.count("linear_num_key_heads"),
                                    .value_heads = config.count("linear_num_value_heads"),
                                    .key_dim = config.count("linear_key_head_dim"),
                                    .value_dim = config.count("linear_value_head_dim"),
                                    .conv_width = config.count("linear_conv_kernel_dim")};
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  }
  return {shape, RmsNorm::Options::from(config, /*zero_centred=*/false)};
}

Branch GatedDeltaNet::operator()(const Normed& x) const {
  Program& program = *x.program;
  const op::GatedDelta::Shape& shape = options.shape;
  const int heads = shape.value_heads;
  const int width = heads * shape.value_dim;

  const auto projection = [&](std::string_view name, int rows) { return (weights / name).matrix({rows, x.width()}); };
  const auto qkv = merged_output(program, {projection("in_proj_qkv", shape.channels())}, Role::gdn_input);
  const auto z = merged_output(program, {projection("in_proj_z", width)}, Role::gdn_output);
  const auto gates =
      merged_output(program, {projection("in_proj_b", heads), projection("in_proj_a", heads)}, Role::gdn_gates);
  program.ops.push_back({label_of(weights / "in_proj"), op::Linear{.input = x.operand(), .outputs = {qkv, z, gates}}});

  // Synthetic values follow Mamba-2's initialisation: decay rates of 1 to 16, and time steps of 0.001 to 0.1.
  std::vector<float> decay_rate = (weights / "A_log").vector({{heads}, 0, std::log(16.F)});
  for (float& rate : decay_rate) rate = std::exp(rate);
  const Value mixed = program.add_value(width, Role::linear_input);
  program.ops.push_back(
      {label_of(weights),
       op::GatedDelta{.qkv = qkv.value,
                      .z = z.value,
                      .gates = gates.value,
                      .shape = shape,
                      .conv = (weights / "conv1d.weight").vector({{shape.channels(), 1, shape.conv_width}, -1, 1}),
                      .decay_rate = std::move(decay_rate),
                      .dt_bias = (weights / "dt_bias").vector({{heads}, std::log(0.001F), std::log(0.1F)}),
                      .norm = RmsNorm{weights / "norm", options.norm}.over(shape.value_dim),
                      .output = mixed}});

  const Weights out = weights / "out_proj";
  return project_back(out, mixed, out.matrix({x.width(), width}));
}

}  // namespace sluice::nn
