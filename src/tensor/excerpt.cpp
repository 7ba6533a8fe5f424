#include "tensor/excerpt.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/error.h"
#include "tensor/rows.h"

namespace sluice {
namespace {

// With this scale of the matrix, E4M3's normal range covers groups whose largest weight is 0.0002 to 5, so nothing has
// to be read in advance. Larger weights saturate.
constexpr float kNvfp4Scale = 0x1p-9F;
constexpr float kLargestE2m1 = 6;

// Fills the excerpt's codes and scales for one row of the whole matrix.
using MakeRow = std::function<void(const Matrix& whole, int row, std::byte* codes, std::byte* scales)>;

// It has the whole's rows but for a run of them, which starts at `gap`.
class Excerpt final : public RowSource {
 public:
  Excerpt(Matrix whole, const MatrixView& shape, int gap, MakeRow make)
      : whole_(std::move(whole)), shape_(shape), gap_(gap), make_(std::move(make)) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    MatrixView view = shape_;
    view.rows = count;
    buffer.resize(view.bytes());
    std::byte* scales = buffer.data() + view.code_bytes();
    for (int row = 0; row < count; ++row) {
      make_(whole_, origin(first + row), buffer.data() + row * view.row_bytes(),
            scales + row * view.scale_bytes() / count);
    }
    view.codes = buffer.data();
    view.scales = view.scale_bytes() > 0 ? scales : nullptr;
    return view;
  }

  void release(int first, int count) const override {
    release_rows(whole_, origin(first), origin(first + count - 1) + 1 - origin(first));
  }

 private:
  int origin(int row) const { return row < gap_ ? row : row + whole_.rows - shape_.rows; }

  Matrix whole_;
  MatrixView shape_;
  int gap_;
  MakeRow make_;
};

Matrix excerpt(const Matrix& whole, std::string name, MatrixView shape, int gap, MakeRow make) {
  if (whole.synthetic()) {
    return synthetic_matrix(std::move(name), shape.format, shape.rows, shape.cols,
                            1 / std::sqrt(static_cast<float>(whole.cols)));
  }
  const auto source = std::make_shared<Excerpt>(whole, shape, gap, std::move(make));
  shape.source = source.get();
  return {shape, std::move(name), source, whole.file_backed};
}

void to_nvfp4(const std::vector<float>& weights, std::byte* codes, std::byte* scales) {
  for (size_t group = 0; group < weights.size() / kNvfp4Group; ++group) {
    const float* x = &weights[group * kNvfp4Group];
    uint32_t largest = 0;
    for (int i = 0; i < kNvfp4Group; ++i) largest = std::max(largest, bits_of(std::abs(x[i])));
    // E4M3 is the top of a float, rounded and with another bias.
    const uint32_t wanted = bits_of(float_from_bits(largest) / (kLargestE2m1 * kNvfp4Scale));
    const auto scale =
        static_cast<uint8_t>(std::clamp(static_cast<int>((wanted + 0x80000) >> 20) - (120 << 3), 8, 0x7E));
    scales[group] = std::byte{scale};

    const float factor = 1 / (from_e4m3(scale) * kNvfp4Scale);
    std::array<uint32_t, kNvfp4Group> nibbles{};
    for (int i = 0; i < kNvfp4Group; ++i) {
      const float y = std::abs(x[i]) * factor;
      nibbles[i] = bits_of(x[i]) >> 31 << 3;
#pragma GCC unroll 8
      for (const float midpoint : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F}) nibbles[i] += y > midpoint ? 1 : 0;
    }
    for (size_t i = 0; i < kNvfp4Group / 2; ++i)
      *codes++ = static_cast<std::byte>(nibbles[2 * i] | nibbles[2 * i + 1] << 4);
  }
}

}  // namespace

Matrix columns_of(const Matrix& matrix, int first, int count) {
  return excerpt(matrix, format("{}[:, {}:{}]", matrix.name, first, first + count),
                 {.format = WeightFormat::f32, .rows = matrix.rows, .cols = count}, 0,
                 [=](const Matrix& whole, int row, std::byte* codes, std::byte* /*scales*/) {
                   memcpy(codes, &dense_row(whole, row)[first], count * sizeof(float));
                 });
}

Matrix reordered(const Matrix& matrix, const std::shared_ptr<const std::vector<int32_t>>& order) {
  Matrix result = excerpt(matrix, matrix.name, {.format = WeightFormat::f32, .rows = matrix.rows, .cols = matrix.cols},
                          0, [=](const Matrix& whole, int row, std::byte* codes, std::byte* /*scales*/) {
                            const std::vector<float> weights = dense_row(whole, row);
                            for (size_t c = 0; c < weights.size(); ++c) {
                              memcpy(codes + c * sizeof(float), &weights[order ? (*order)[c] : c], sizeof(float));
                            }
                          });
  result.input_order = order;
  return result;
}

Matrix coarsened(const Matrix& matrix, int gap, int omitted) {
  const bool coarse = 8 * matrix.bytes() <= int64_t{5} * matrix.rows * matrix.cols;
  if (coarse && omitted == 0) return matrix;
  const bool copies = matrix.format == WeightFormat::nvfp4 && matrix.source == nullptr;
  const MatrixView shape{.format = WeightFormat::nvfp4,
                         .scale_dtype = DType::fp8,
                         .rows = matrix.rows - omitted,
                         .cols = matrix.cols,
                         .scale = copies ? matrix.scale : kNvfp4Scale};
  if (matrix.cols % kNvfp4Group != 0) fail("{} has {} columns, which no drafter can use", matrix.name, matrix.cols);
  return excerpt(matrix, matrix.name + "[coarse]", shape, gap,
                 [=](const Matrix& whole, int row, std::byte* codes, std::byte* scales) {
                   if (!copies) return to_nvfp4(dense_row(whole, row), codes, scales);
                   const MatrixView stored = slice_rows(whole, row, 1);
                   std::copy_n(stored.codes, stored.code_bytes(), codes);
                   std::copy_n(stored.scales, stored.scale_bytes(), scales);
                 });
}

}  // namespace sluice
