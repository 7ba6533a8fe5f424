#pragma once

#include "nn/tensor.h"

namespace sluice::nn {

// RMSNorm or LayerNorm.
struct Norm {
  struct Options {
    float eps = 0;
    bool zero_centred = false;  // it scales by 1 + weight
    bool centred = false;       // it subtracts the mean
    bool bias = false;

    static Options rms(const Config& config, bool zero_centred = false);
    static Options layer(const Config& config, bool bias = true);
  };

  Weights weights;
  Options options;

  std::vector<float> scale(const TensorShape& shape) const;
  op::RmsNorm over(int width) const { return {scale({width}), options.eps}; }

  // As an op of its own, in which each run of `group` columns has its own statistics.
  op::Norm general(Tensor x, int group) const;
  Branch branch(Tensor x) const { return {x.program, x.width(), label_of(weights), general(x, x.width())}; }

  // Before a block, into whose first op an RMSNorm is fused.
  Normed operator()(Tensor x) const;

  // After a block, before the sum.
  Branch operator()(Branch result) const { return branch(evaluate(std::move(result))); }

  // After the sum.
  Tensor of_stream(Tensor x) const { return evaluate(branch(x), Role::residual); }
};

// Applies the norm that `x` still waits for.
Tensor evaluate(const Normed& x);

// activation(x) * the columns of `factor` from `first` on
Tensor gate(std::string label, Activation activation, Tensor x, Tensor factor, int first = 0);

void multiply(std::vector<float>& values, float factor);
std::vector<float> repeated(const std::vector<float>& values, int times);

}  // namespace sluice::nn
