#include "nn/norm.h"

#include "nn/linear.h"

namespace sluice::nn {

Norm::Options Norm::Options::rms(const Config& config, bool zero_centred) {
  return {.eps = static_cast<float>(config.positive("rms_norm_eps", 1e-6)), .zero_centred = zero_centred};
}

Norm::Options Norm::Options::layer(const Config& config, bool bias) {
  return {.eps = static_cast<float>(config.positive("layer_norm_eps", 1e-5)), .centred = true, .bias = bias};
}

std::vector<float> Norm::scale(const TensorShape& shape) const {
  const float offset = options.zero_centred ? 1 : 0;
  std::vector<float> factors = (weights / "weight").vector({shape, 0.9F - offset, 1.1F - offset});
  for (float& factor : factors) factor += offset;
  return factors;
}

op::Norm Norm::general(Tensor x, int group) const {
  return {.source = x.value,
          .groups = std::vector(x.width() / group, group),
          .centred = options.centred,
          .eps = options.eps,
          .scale = scale({x.width()}),
          .bias = options.bias ? read_bias(weights / "bias", {x.width()}) : std::vector<float>()};
}

Normed Norm::operator()(Tensor x) const {
  return options.centred ? Normed{evaluate(branch(x), Role::linear_input)} : Normed{x, over(x.width())};
}

Tensor evaluate(const Normed& x) {
  if (!x.norm) return {x.program, x.value};
  const op::Norm norm{.source = x.value, .groups = {x.width()}, .eps = x.norm->eps, .scale = x.norm->scale};
  return evaluate({x.program, x.width(), "norm", norm}, Role::linear_input);
}

Tensor gate(std::string label, Activation activation, Tensor x, Tensor factor, int first) {
  const op::Norm product{.source = x.value, .activation = activation, .factor = factor.value, .first_factor = first};
  return evaluate({x.program, x.width(), std::move(label), product}, Role::activation);
}

void multiply(std::vector<float>& values, float factor) {
  for (float& value : values) value *= factor;
}

std::vector<float> repeated(const std::vector<float>& values, int times) {
  std::vector<float> all;
  for (int i = 0; i < times; ++i) all.insert(all.end(), values.begin(), values.end());
  return all;
}

}  // namespace sluice::nn
