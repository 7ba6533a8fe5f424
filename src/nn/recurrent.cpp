#include "nn/recurrent.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "nn/linear.h"
#include "tensor/row_runs.h"

namespace sluice::nn {
namespace {

using Shape = op::GatedDelta::Shape;

struct Projections {
  std::vector<Matrix> qkv, z, gates;
};

Projections separate(const Weights& weights, const Shape& shape, int cols) {
  const auto read = [&](std::string_view name, int rows) { return (weights / name).matrix({rows, cols}); };
  return {{read("in_proj_qkv", shape.channels())},
          {read("in_proj_z", shape.value_heads * shape.value_dim)},
          {read("in_proj_b", shape.value_heads), read("in_proj_a", shape.value_heads)}};
}

Projections interleaved(const Weights& weights, const Shape& shape, int cols) {
  const int group = shape.value_heads / shape.key_heads;
  const int key = shape.key_dim, value = group * shape.value_dim, stride = 2 * (key + value);
  const Matrix qkvz = (weights / "in_proj_qkvz").matrix({shape.key_heads * stride, cols});
  const Matrix ba = (weights / "in_proj_ba").matrix({2 * shape.value_heads, cols});
  return {{rows_of(qkvz, {0, key, stride}), rows_of(qkvz, {key, key, stride}), rows_of(qkvz, {2 * key, value, stride})},
          {rows_of(qkvz, {2 * key + value, value, stride})},
          {rows_of(ba, {0, group, 2 * group}), rows_of(ba, {group, group, 2 * group})}};
}

// Mamba-2 stores z, x, B, C and the time steps in one matrix.
Projections of_mamba(const Weights& module, const Shape& shape, int cols) {
  const int inner = shape.value_heads * shape.value_dim, keys = shape.key_heads * shape.key_dim;
  const Matrix whole = module.matrix({inner + shape.channels() + shape.value_heads, cols});
  const auto part = [&](std::string_view name, int first, int rows) {
    return (module / name).slice(whole, first, rows);
  };
  return {{part("C", 2 * inner + keys, keys), part("B", 2 * inner, keys), part("x", inner, inner)},
          {part("z", 0, inner)},
          {part("dt", 2 * (inner + keys), shape.value_heads)}};
}

// From rows of x, B and C to rows of C, B and x.
std::vector<float> as_qkv(std::vector<float> rows, const Shape& shape) {
  const int64_t keys = std::ssize(rows) / shape.channels() * shape.key_heads * shape.key_dim;
  std::rotate(rows.begin(), rows.end() - 2 * keys, rows.end());
  std::rotate(rows.begin(), rows.begin() + keys, rows.begin() + 2 * keys);
  return rows;
}

// Fills in an op's three inputs.
op::GatedDelta project_input(const Weights& weights, const Normed& x, Projections in, const Shape& shape) {
  const std::vector<Tensor> inputs = project(label_of(weights / "in_proj"), x,
                                             {{{std::move(in.qkv)}, Role::gdn_input},
                                              {{std::move(in.z)}, Role::gdn_output},
                                              {{std::move(in.gates)}, Role::gdn_gates}});
  return {.qkv = inputs[0].value, .z = inputs[1].value, .gates = inputs[2].value, .shape = shape};
}

std::vector<float> read_taps(const Weights& module, int channels, int width) {
  return (module / "weight").vector({{channels, 1, width}, -1, 1});
}

// Reads the rates of decay, and records the op.
Tensor recur(Program& program, const Weights& weights, op::GatedDelta op) {
  const int heads = op.shape.value_heads;
  const bool kda = op.rule == op::GatedDelta::Rule::kda;
  // Synthetic values follow Mamba-2's initialisation: decay rates of 1 to 16, and time steps of 0.001 to 0.1.
  op.decay_rate =
      (weights / "A_log").vector({kda ? TensorShape{1, 1, heads, 1} : TensorShape{heads}, 0, std::log(16.F)});
  for (float& rate : op.decay_rate) rate = std::exp(rate);
  op.dt_bias =
      (weights / "dt_bias").vector({{kda ? heads * op.shape.key_dim : heads}, std::log(0.001F), std::log(0.1F)});
  const Value mixed = op.output = program.add_value(heads * op.shape.value_dim, Role::linear_input);
  program.ops.push_back({label_of(weights), std::move(op)});
  return {&program, mixed};
}

}  // namespace

Branch GatedDeltaNet::operator()(const Normed& x) const {
  config.choice("hidden_act", {"silu", "swish"});
  config.choice("output_gate_type", {"swish", "silu"});
  const Shape shape{.key_heads = config.count("linear_num_key_heads"),
                    .value_heads = config.count("linear_num_value_heads"),
                    .key_dim = config.count("linear_key_head_dim"),
                    .value_dim = config.count("linear_value_head_dim"),
                    .conv_width = config.count("linear_conv_kernel_dim")};
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  }
  op::GatedDelta op =
      project_input(weights, x, (interleaved ? nn::interleaved : separate)(weights, shape, x.width()), shape);
  op.conv = read_taps(weights / "conv1d", shape.channels(), shape.conv_width);
  op.norm = Norm{weights / "norm", Norm::Options::rms(config)}.over(shape.value_dim);
  return Linear{weights / "out_proj", x.width()}({recur(*x.program, weights, std::move(op))});
}

Branch KimiDeltaAttention::operator()(const Normed& x) const {
  const int width = heads * head_dim;
  const auto read = [&](std::string_view name, int rows) { return Linear{weights / name, rows}.output(x.width()); };
  const std::vector<Tensor> inputs =
      project(label_of(weights / "in_proj"), x,
              {{merged(weights, "qkv_proj", {{"q_proj", width}, {"k_proj", width}, {"v_proj", width}}, x.width(), {}),
                Role::gdn_input},
               {read("f_a_proj", head_dim), Role::linear_input},
               {read("g_a_proj", head_dim), Role::linear_input},
               {read("b_proj", heads), Role::gdn_gates}});
  op::GatedDelta op{.qkv = inputs[0].value,
                    .z = evaluate(Linear{weights / "g_b_proj", width}({inputs[2]}), Role::gdn_output).value,
                    .gates = inputs[3].value,
                    .shape = {heads, heads, head_dim, head_dim, conv_width},
                    .norm = Norm{weights / "o_norm", norm}.over(head_dim),
                    .rule = op::GatedDelta::Rule::kda,
                    .decays = evaluate(Linear{weights / "f_b_proj", width}({inputs[1]}), Role::gdn_gates).value};
  for (const char* name : {"q_conv1d", "k_conv1d", "v_conv1d"}) {
    std::ranges::copy(read_taps(weights / name, width, conv_width), std::back_inserter(op.conv));
  }
  return Linear{weights / "o_proj", x.width()}({recur(*x.program, weights, std::move(op))});
}

Branch Mamba2::operator()(const Normed& x) const {
  config.choice("mamba_hidden_act", {"silu", "swish"});
  for (const char* key : {"use_bias", "mamba_proj_bias", "mamba_dt_limit"}) config.forbid(key);
  if (config.has("time_step_limit") && !config.equals("time_step_limit", "[0, Infinity]") &&
      !config.equals("time_step_limit", R"([0, {"__float__": "Infinity"}])")) {
    config.refuse("time_step_limit", "Sluice does not limit time steps");
  }
  const Shape shape{.key_heads = config.count("n_groups"),
                    .value_heads = config.count("mamba_num_heads"),
                    .key_dim = config.count("ssm_state_size"),
                    .value_dim = config.count("mamba_head_dim"),
                    .conv_width = config.count("conv_kernel")};
  if (shape.value_heads % shape.key_heads != 0) config.refuse("n_groups", "it must divide mamba_num_heads");

  op::GatedDelta op = project_input(weights, x, of_mamba(weights / "in_proj", shape, x.width()), shape);
  const Tensor z{x.program, std::exchange(op.z, {})};
  op.rule = op::GatedDelta::Rule::mamba2;
  op.conv = as_qkv(read_taps(weights / "conv1d", shape.channels(), shape.conv_width), shape);
  op.conv_bias = config.flag("use_conv_bias", true)
                     ? as_qkv(read_bias(weights / "conv1d.bias", {shape.channels()}), shape)
                     : std::vector<float>(shape.channels());
  op.skip = (weights / "D").vector({{shape.value_heads}, 0.5F, 1.5F});

  op::Norm gated = Norm{weights / "norm", Norm::Options::rms(config)}.general(z, z.width() / shape.key_heads);
  gated.activation = Activation::silu;
  gated.factor = recur(*x.program, weights, std::move(op)).value;
  const Tensor mixed = evaluate({x.program, z.width(), label_of(weights / "norm"), gated}, Role::linear_input);
  return Linear{weights / "out_proj", x.width()}({mixed});
}

}  // namespace sluice::nn
