#pragma once

#include "nn/tensor.h"

namespace sluice::nn {

// A projection to `width` columns.
struct Linear {
  struct Options {
    bool bias = false;
    bool transposed = false;  // as MatrixSpec has it
    MatrixUse use = MatrixUse::projection;
    Activation activation = Activation::none;
  };

  Weights weights;
  int width = 0;
  Options options;

  // For an op that has other outputs too. It has no value yet.
  op::Linear::Output output(int cols) const;

  Branch operator()(const Normed& x) const;
};

// Children of `weights` that project one input, as Weights::shards finds them, side by side.
op::Linear::Output merged(const Weights& weights, std::string_view fused, const std::vector<Weights::Shard>& shards,
                          int cols, const Linear::Options& options);

struct Projection {
  op::Linear::Output output;
  Role role = Role::linear_output;
};

// Records them as one op.
std::vector<Tensor> project(std::string label, const Normed& x, std::vector<Projection> projections);

std::vector<float> read_bias(const Weights& tensor, const TensorShape& shape);

}  // namespace sluice::nn
