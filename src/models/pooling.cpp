#include "models/pooling.h"

#include <cmath>
#include <numeric>

namespace sluice {

std::vector<float> Pooling::project(std::vector<float> pooled) const {
  for (const Dense& layer : dense) {
    std::vector<float> outputs = layer.bias;
    const float* weights = layer.weights.data();
    for (float& output : outputs) {
      output = std::transform_reduce(pooled.begin(), pooled.end(), weights, output);
      if (layer.tanh) output = std::tanh(output);
      weights += pooled.size();
    }
    pooled = std::move(outputs);
  }
  return pooled;
}

}  // namespace sluice
