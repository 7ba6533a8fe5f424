#include "nn/linear.h"

#include <algorithm>
#include <iterator>

namespace sluice::nn {

// Biases are read first, since reading an integer matrix discards a bias of zeros.
op::Linear::Output Linear::output(int cols) const {
  op::Linear::Output output{.activation = options.activation};
  if (options.bias) output.bias = read_bias(weights / "bias", {width});
  output.shards.push_back(
      weights.matrix({.rows = width, .cols = cols, .use = options.use, .transposed = options.transposed}));
  return output;
}

Branch Linear::operator()(const Normed& x) const {
  return {x.program, width, label_of(weights), op::Linear{.input = x.operand(), .outputs = {output(x.width())}}};
}

op::Linear::Output merged(const Weights& weights, std::string_view fused, const std::vector<Weights::Shard>& shards,
                          int cols, const Linear::Options& options) {
  op::Linear::Output output;
  if (options.bias) {
    Weights::Shard whole{fused};
    for (const Weights::Shard& shard : shards) whole.rows += shard.rows;
    for (const Weights::Shard& stored : (weights / fused).has_matrix() ? std::vector{whole} : shards) {
      std::ranges::copy(read_bias(weights / stored.name / "bias", {stored.rows}), std::back_inserter(output.bias));
    }
  }
  output.shards = weights.shards(fused, shards, cols, options.transposed);
  return output;
}

std::vector<Tensor> project(std::string label, const Normed& x, std::vector<Projection> projections) {
  op::Linear linear{.input = x.operand()};
  std::vector<Tensor> results;
  for (Projection& projection : projections) {
    int width = 0;
    for (const Matrix& shard : projection.output.shards) width += shard.rows;
    projection.output.value = x.program->add_value(width, projection.role);
    results.push_back({x.program, projection.output.value});
    linear.outputs.push_back(std::move(projection.output));
  }
  x.program->ops.push_back({std::move(label), std::move(linear)});
  return results;
}

std::vector<float> read_bias(const Weights& tensor, const TensorShape& shape) {
  return tensor.vector({shape, -0.01F, 0.01F});
}

}  // namespace sluice::nn
