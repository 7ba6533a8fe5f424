#pragma once

#include <span>
#include <utility>

#include "tensor/matrix.h"

namespace sluice {

// A matrix that owns these rows of `cols` weights.
inline Matrix float_matrix(std::string name, std::vector<float> weights, int cols) {
  const auto owner = std::make_shared<const std::vector<float>>(std::move(weights));
  const MatrixView view{.format = WeightFormat::f32,
                        .rows = static_cast<int>(owner->size() / cols),
                        .cols = cols,
                        .codes = std::as_bytes(std::span(*owner)).data()};
  return {view, std::move(name), owner};
}

}  // namespace sluice
