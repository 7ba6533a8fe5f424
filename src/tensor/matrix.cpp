#include "tensor/matrix.h"

#include <cmath>
#include <utility>

#include "tensor/coding.h"
#include "tensor/rows.h"

namespace sluice {
namespace {

// Codings differ too much for a table of constants, so the first chunks of one seed are measured.
float coded_rms(WeightFormat format) {
  static const auto table = [] {
    constexpr int kCols = 1 << 14;
    std::array<float, kWeightFormatNames.size()> result{};
    std::vector<float> row(kCols);
    for (auto i = static_cast<size_t>(WeightFormat::int4); i < result.size(); ++i) {
      dense_row({.format = static_cast<WeightFormat>(i), .rows = 1, .cols = kCols, .group_cols = 32}, 0, row.data());
      for (const float weight : row) result[i] += weight * weight;
      result[i] = std::sqrt(result[i] / kCols);
    }
    return result;
  }();
  return table[static_cast<size_t>(format)];
}

}  // namespace

float MatrixView::weight(int r, int c) const {
  if (source != nullptr) {
    RowBuffer buffer;
    return read_rows(*this, r, 1, buffer).weight(0, c);
  }
  if (!is_coded(format)) return code_value(r, c) * group_scale(r, c) * row_scale(r);
  Chunk chunk;
  unpack_chunks(*this, r, c / kChunkCols, 1, &chunk);
  return chunk.value(coding_of(*this), c % kChunkCols) * row_scale(r);
}

Matrix synthetic_matrix(std::string name, WeightFormat format, int rows, int cols, float rms, int group_cols) {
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
  matrix.group_cols = is_integer(format) ? group_cols : 0;
  matrix.scale = is_coded(format) ? rms / coded_rms(format)
                                  : rms / (nvfp4 ? kE2m1CodeRms : kFloatCodeRms) / (grouped ? kGroupScaleRms : 1);
  for (const unsigned char c : name) matrix.seed = random_bits(matrix.seed, c);
  matrix.name = std::move(name);
  return matrix;
}

}  // namespace sluice
