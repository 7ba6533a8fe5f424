#include "tensor/excerpt.h"

#include <algorithm>
#include <bit>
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

using Quad = float __attribute__((vector_size(16)));
using QuadBits = int32_t __attribute__((vector_size(16)));
using Group = std::array<Quad, kNvfp4Group / 4>;

Quad max(Quad a, Quad b) { return a > b ? a : b; }

// Of magnitudes. Adding 2^22 times a number's power of two leaves it one bit of mantissa.
Quad nearest_e2m1(Quad x) {
  x = x < kLargestE2m1 ? x : kLargestE2m1;
  const auto shifter = std::bit_cast<Quad>((std::bit_cast<QuadBits>(max(x, Quad{} + 1)) & 0x7F800000) + (22 << 23));
  return x + shifter - shifter;
}

// E4M3 is the top of a float, with another bias.
float unit_of(int scale) { return float_from_bits((scale + (120 << 3)) << 20) * kNvfp4Scale; }

// The E4M3 scale that maps the largest weight to about 6.
int scale_of(const Group& magnitudes) {
  const Quad top = max(max(magnitudes[0], magnitudes[1]), max(magnitudes[2], magnitudes[3]));
  const float wanted = std::max({top[0], top[1], top[2], top[3]}) * (1 / (kLargestE2m1 * kNvfp4Scale));
  return std::clamp(static_cast<int>((bits_of(wanted) + 0x80000) >> 20) - (120 << 3), 8, 0x7E);
}

void to_nvfp4(const std::vector<float>& weights, std::byte* codes, std::byte* scales) {
  for (size_t first = 0; first < weights.size(); first += kNvfp4Group) {
    const auto bits = load_unaligned<std::array<QuadBits, Group{}.size()>>(&weights[first]);
    Group magnitudes;
#pragma GCC unroll 4
    for (size_t i = 0; i < bits.size(); ++i) magnitudes[i] = std::bit_cast<Quad>(bits[i] & 0x7FFFFFFF);
    const int scale = scale_of(magnitudes);
    *scales++ = static_cast<std::byte>(scale);
    const float factor = 1 / unit_of(scale);
#pragma GCC unroll 4
    for (size_t i = 0; i < bits.size(); ++i) {
      // From 1 on, E2M1 is the top of a float too.
      const Quad level = nearest_e2m1(magnitudes[i] * factor);
      const QuadBits code = level < 1 ? (level > 0) & 1 : (std::bit_cast<QuadBits>(level) >> 22) - (126 << 1);
      const QuadBits nibbles = code | (bits[i] >> 28 & 8);
      *codes++ = static_cast<std::byte>(nibbles[0] | nibbles[1] << 4);
      *codes++ = static_cast<std::byte>(nibbles[2] | nibbles[3] << 4);
    }
  }
}

}  // namespace

Matrix columns_of(const Matrix& matrix, int first, int count) {
  return excerpt(matrix, format("{}[:, {}:{}]", matrix.name, first, first + count),
                 {.format = WeightFormat::f32, .rows = matrix.rows, .cols = count}, 0,
                 [=](const Matrix& whole, int row, std::byte* codes, std::byte* /*scales*/) {
                   std::vector<float> weights = dense_row(whole, row);
                   weights.resize(first + count);
                   memcpy(codes, &weights[first], count * sizeof(float));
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

Matrix scaled_columns(const Matrix& matrix, std::vector<float> factors) {
  const MatrixView shape{.format = WeightFormat::bf16, .rows = matrix.rows, .cols = matrix.cols};
  return excerpt(matrix, matrix.name, shape, 0,
                 [factors = std::move(factors)](const Matrix& whole, int row, std::byte* codes, std::byte* /*scales*/) {
                   const std::vector<float> weights = dense_row(whole, row);
                   for (size_t col = 0; col < weights.size(); ++col) {
                     const uint16_t bits = to_bf16(weights[col] * factors[col]);
                     memcpy(codes + col * sizeof bits, &bits, sizeof bits);
                   }
                 });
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
