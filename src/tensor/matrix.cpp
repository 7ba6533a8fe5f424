#include "tensor/matrix.h"

#include <utility>

namespace sluice {

Matrix synthetic_matrix(std::string name, WeightFormat format, int rows, int cols, float rms) {
  // Root mean squares of MatrixView's synthetic codes and scales.
  constexpr float kFloatCodeRms = 1.72F;
  constexpr float kE2m1CodeRms = 2.93F;
  constexpr float kGroupScaleRms = 1.47F;
  const bool nvfp4 = format == WeightFormat::nvfp4;
  const bool grouped = nvfp4 || format == WeightFormat::fp8_block;

  Matrix matrix;
  matrix.format = format;
  matrix.scale_dtype = nvfp4 ? DType::fp8 : DType::bf16;
  matrix.rows = rows;
  matrix.cols = cols;
  matrix.scale = rms / (nvfp4 ? kE2m1CodeRms : kFloatCodeRms) / (grouped ? kGroupScaleRms : 1);
  for (const unsigned char c : name) matrix.seed = random_bits(matrix.seed, c);
  matrix.name = std::move(name);
  return matrix;
}

}  // namespace sluice
