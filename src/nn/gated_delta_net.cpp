#include "nn/gated_delta_net.h"

#include <cmath>

#include "tensor/row_runs.h"

namespace sluice::nn {
namespace {

struct Projections {
  std::vector<Matrix> qkv, z, gates;
};

Projections separate(const Weights& weights, const op::GatedDelta::Shape& shape, int cols) {
  const auto read = [&](std::string_view name, int rows) { return (weights / name).matrix({rows, cols}); };
  return {{read("in_proj_qkv", shape.channels())},
          {read("in_proj_z", shape.value_heads * shape.value_dim)},
          {read("in_proj_b", shape.value_heads), read("in_proj_a", shape.value_heads)}};
}

Projections interleaved(const Weights& weights, const op::GatedDelta::Shape& shape, int cols) {
  const int group = shape.value_heads / shape.key_heads;
  const int key = shape.key_dim, value = group * shape.value_dim, stride = 2 * (key + value);
  const Matrix qkvz = (weights / "in_proj_qkvz").matrix({shape.key_heads * stride, cols});
  const Matrix ba = (weights / "in_proj_ba").matrix({2 * shape.value_heads, cols});
  return {{rows_of(qkvz, {0, key, stride}), rows_of(qkvz, {key, key, stride}), rows_of(qkvz, {2 * key, value, stride})},
          {rows_of(qkvz, {2 * key + value, value, stride})},
          {rows_of(ba, {0, group, 2 * group}), rows_of(ba, {group, group, 2 * group})}};
}

}  // namespace

GatedDeltaNet::Options GatedDeltaNet::Options::from(const Config& config, bool interleaved) {
  config.choice("output_gate_type", {"swish", "silu"});
  const op::GatedDelta::Shape shape{.key_heads = config.count("linear_num_key_heads"),
                                    .value_heads = config.count("linear_num_value_heads"),
                                    .key_dim = config.count("linear_key_head_dim"),
                                    .value_dim = config.count("linear_value_head_dim"),
                                    .conv_width = config.count("linear_conv_kernel_dim")};
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  }
  return {shape, RmsNorm::Options::from(config, /*zero_centred=*/false), interleaved};
}

Branch GatedDeltaNet::operator()(const Normed& x) const {
  Program& program = *x.program;
  const op::GatedDelta::Shape& shape = options.shape;
  const int heads = shape.value_heads;
  const int width = heads * shape.value_dim;

  const Projections in = (options.interleaved ? interleaved : separate)(weights, shape, x.width());
  const auto qkv = merged_output(program, in.qkv, Role::gdn_input);
  const auto z = merged_output(program, in.z, Role::gdn_output);
  const auto gates = merged_output(program, in.gates, Role::gdn_gates);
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
