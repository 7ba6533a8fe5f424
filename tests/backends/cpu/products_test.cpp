// Every weight format on every instruction set that this processor has. The activations are ones that int8 and bf16
// hold exactly, so the results are held to f32's rounding, where the op suite has to allow for int8's.
#include <gtest/gtest.h>

#include <bitset>
#include <cmath>

#include "backends/cpu/gemm.h"
#include "tensor/rows.h"

namespace sluice::cpu {
namespace {

constexpr int kRows = 83;
constexpr int kCols = 512;
constexpr int kInputs = 7;  // distinct rows of activations
constexpr std::array kHeights{1, 2, 3, 4, 7, 9, 16, 17, 35, 270};

std::vector<WeightFormat> all_formats() {
  std::vector<WeightFormat> formats;
  for (size_t i = 0; i < kWeightFormatNames.size(); ++i) formats.push_back(static_cast<WeightFormat>(i));
  return formats;
}

// Each 16 columns are a power of two times integers, of which one is 127 and no pair adds up to more. The first row is
// as large as that allows, to saturate any sum that can be.
std::vector<float> exact_inputs() {
  std::vector<float> x(size_t{kInputs} * kCols);
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    const int value = i % 16 == 4   ? 127
                      : i % 16 == 5 ? 0
                      : i < kCols   ? 63
                                    : static_cast<int>(random_bits(1, i) % 127) - 63;
    x[i] = std::ldexp(static_cast<float>(value), static_cast<int>(random_bits(2, i / 32) % 4) - 8);
  }
  return x;
}

// Random bytes in GGUF's blocks, drawn again until a block's scales are moderate.
Matrix stored_blocks(WeightFormat format) {
  Matrix matrix{{.format = format, .rows = kRows, .cols = kCols}};
  const StoredBlock block = stored_block(format);
  const auto bytes = std::make_shared<std::vector<std::byte>>(matrix.code_bytes());
  std::vector<float> weights(block.cols);
  uint64_t drawn = 0;
  for (std::byte* next = bytes->data(); next < bytes->data() + bytes->size();) {
    std::generate_n(next, block.bytes, [&] { return static_cast<std::byte>(random_bits(3, drawn++)); });
    dense_row({.format = format, .rows = 1, .cols = block.cols, .codes = next}, 0, weights.data());
    if (std::ranges::all_of(weights, [](float weight) { return std::abs(weight) < 100; })) next += block.bytes;
  }
  matrix.codes = bytes->data();
  matrix.owner = bytes;
  return matrix;
}

Matrix random_matrix(WeightFormat format) { return synthetic_matrix("matrix", format, kRows, kCols, 1); }

// Dot products in double, and the most that f32 may be off from each.
struct Expected {
  std::vector<double> values, limits;

  Expected(const Matrix& matrix, const std::vector<float>& x) {
    for (int row = 0; row < kRows; ++row) {
      const std::vector<float> weights = dense_row(matrix, row);
      for (int64_t input = 0; input < kInputs; ++input) {
        double value = 0;
        double size = 0;
        for (int col = 0; col < kCols; ++col) {
          value += double{weights[col]} * x[input * kCols + col];
          size += std::abs(weights[col] * x[input * kCols + col]);
        }
        values.push_back(value);
        limits.push_back(size * 0x1p-18);
      }
    }
  }
};

class Products : public ::testing::TestWithParam<InstructionSet> {
 protected:
  Products() {
    for (size_t i = 0; i < gather_.size(); ++i) gather_[i] = static_cast<int>(i % kInputs);
  }

  std::vector<float> multiply(const PrecisionOverrides& dtypes, int height, Gemm::Output output) {
    output.stride = output.weight->rows;
    std::vector<float> y(height * output.stride, 1);
    output.y = y.data();
    output.residual = output.up == nullptr ? y.data() : nullptr;
    Gemm gemm(*kernels_for(GetParam()), resolve_precision(Device::cpu, dtypes), team_, 1);
    gemm.add({.data = x_.data(), .rows = height, .gather = gather_.data()}, output);
    gemm.run();
    return y;
  }

  void expect_exact(const Matrix& matrix) {
    Weights weights;
    const PackedMatrix* packed = weights.add(matrix);
    weights.load(team_.pool());
    const Expected expected(matrix, x_);
    const auto check = [&](const PrecisionOverrides& dtypes, int height, double slack) {
      const std::vector<float> y = multiply(dtypes, height, {.weight = packed});
      for (size_t i = 0; i < y.size(); ++i) {
        const size_t at = i % kRows * kInputs + i / kRows % kInputs;
        if (std::abs(y[i] - 1 - expected.values[at]) <= slack * expected.limits[at] + 0x1p-22) continue;
        FAIL() << name_of(matrix.format) << ", " << height << " rows: element " << i << " is " << y[i] - 1 << ", not "
               << expected.values[at];
      }
    };
    // Scaled weights are rounded on their way into a product of bf16.
    const bool rounded = is_coded(matrix.format) || matrix.format == WeightFormat::fp8_block;
    for (const int height : kHeights) {
      check({{Role::batched_product, DType::f32}}, height, 1);
      if (kernels_for(GetParam())->bf16 != nullptr) check({}, height, rounded ? 0x1p9 : 1);
    }
    check({{Role::batched_product, DType::f32}, {Role::quantised_product, DType::f32}}, 3, 1);
  }

  Team team_{2, Gemm::scratch_bytes(kCols)};
  std::vector<float> x_ = exact_inputs();
  std::vector<int> gather_ = std::vector<int>(kHeights.back());
};

TEST_P(Products, OfEveryFormat) {
  for (const WeightFormat format : all_formats()) expect_exact(random_matrix(format));
}

TEST_P(Products, OfStoredBlocks) {
  for (const WeightFormat format : all_formats()) {
    if (is_coded(format) && !is_integer(format)) expect_exact(stored_blocks(format));
  }
}

TEST_P(Products, OfEveryFp8Code) {
  std::vector<std::byte> codes(size_t{kRows} * kCols);
  for (const int limit : {0x7F, 8}) {  // then only subnormals, which larger weights would hide
    for (size_t i = 0; i < codes.size(); ++i)
      codes[i] = static_cast<std::byte>(random_bits(4, i) % limit | (random_bits(5, i) & 0x80));
    expect_exact({{.format = WeightFormat::fp8, .rows = kRows, .cols = kCols, .codes = codes.data()}});
  }
}

TEST_P(Products, OfIntegersWithAnyScales) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const int group_cols : {32, 64, kCols}) {
      Matrix matrix = synthetic_matrix("matrix", WeightFormat::uint4, kRows, kCols, 1, group_cols);
      matrix.scale_dtype = dtype;
      expect_exact(matrix);
    }
  }
}

TEST_P(Products, OfTheLargestLevelsDoNotSaturate) {
  for (const WeightFormat format : {WeightFormat::int4, WeightFormat::int8}) {
    const std::vector<std::byte> ones(size_t{kRows} * kCols, std::byte{0xFF});
    const std::vector<float> scales(kRows, 1);
    if (format == WeightFormat::int4) std::ranges::fill(x_, 127);
    expect_exact({{.format = format,
                   .rows = kRows,
                   .cols = kCols,
                   .codes = ones.data(),
                   .scales = reinterpret_cast<const std::byte*>(scales.data()),
                   .group_cols = kCols}});
    x_ = exact_inputs();
  }
}

TEST_P(Products, OfBytesScaleEachHalfOfAGroupByItself) {
  if (GetParam() != InstructionSet::avx2 && GetParam() != InstructionSet::avx512) {
    GTEST_SKIP() << "it has one scale for a group, since its sums cannot saturate";
  }
  for (size_t i = 0; i < x_.size(); ++i) x_[i] = std::ldexp(x_[i], static_cast<int>(random_bits(6, i / 16) % 8) - 7);
  for (const WeightFormat format : {WeightFormat::q8_0, WeightFormat::uint8, WeightFormat::iq4_xs})
    expect_exact(random_matrix(format));
}

// Equal activations are the worst case for instructions that add pairs of products in 16 bits.
TEST_P(Products, OfEqualActivationsAreWithinInt8sRounding) {
  std::ranges::fill(x_, 1);
  for (const WeightFormat format : all_formats()) {
    const Matrix matrix = random_matrix(format);
    Weights weights;
    const PackedMatrix* packed = weights.add(matrix);
    weights.load(team_.pool());
    const Expected expected(matrix, x_);
    const std::vector<float> y = multiply({}, 1, {.weight = packed});
    for (size_t row = 0; row < y.size(); ++row) {
      const double value = expected.values[row * kInputs];
      ASSERT_NEAR(y[row] - 1, value, std::abs(value) / 120 + expected.limits[row * kInputs]) << name_of(format);
    }
  }
}

// Each needs the activations staged in a way of its own.
TEST_P(Products, OfAGateAndAnUpThatDiffer) {
  Matrix reordered = random_matrix(WeightFormat::int4);
  std::vector<int32_t> order(kCols);
  for (int col = 0; col < kCols; ++col) order[col] = col ^ 0x62;
  reordered.input_order = std::make_shared<const std::vector<int32_t>>(order);
  expect_exact(reordered);

  Matrix gate = random_matrix(WeightFormat::q4_k);
  gate.name = "gate";
  for (Matrix up : {reordered, random_matrix(WeightFormat::q6_k), random_matrix(WeightFormat::bf16)}) {
    gate.rows = up.rows = kRows / kBlockCols * kBlockCols;
    Weights weights;
    const PackedMatrix* first = weights.add(gate);
    const Gemm::Output output{.weight = first, .up = weights.add(up, first), .activation = Activation::silu};
    weights.load(team_.pool());
    for (const int height : kHeights) {
      const std::vector<float> gates = multiply({}, height, {.weight = output.weight});
      const std::vector<float> ups = multiply({}, height, {.weight = output.up});
      const std::vector<float> y = multiply({}, height, output);
      for (size_t i = 0; i < y.size(); ++i) {
        const double expected = (gates[i] - 1) / (1 + std::exp(1.0 - gates[i])) * (ups[i] - 1);
        if (std::abs(y[i] - expected) <= 1e-4 * (1 + std::abs(expected))) continue;
        FAIL() << name_of(up.format) << ", " << height << " rows: element " << i << " is " << y[i];
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Products, ::testing::ValuesIn(instruction_sets()),
                         [](const auto& info) { return std::string(name_of(info.param)); });

TEST(PackedMatrices, AreAtMostATenthLargerThanTheirFiles) {
  const std::byte unread{};
  for (const WeightFormat format : all_formats()) {
    Matrix matrix = synthetic_matrix("matrix", format, 1024, 1024, 1);
    matrix.codes = &unread;
    EXPECT_LE(Weights().add(matrix)->bytes(), matrix.bytes() * 11 / 10) << name_of(format);
  }
}

// A file in which reading a matrix maps the one before it too, as page faults do.
struct GreedyFile final : RowSource {
  static constexpr int kMatrices = 200;

  MatrixView read(int first, int count, RowBuffer& /*buffer*/) const override {
    mapped.set(first / kPanelRows).set(std::max(first / kPanelRows - 1, 0));
    most_mapped = std::max(most_mapped, mapped.count());
    return {.rows = count, .cols = kBlockCols};
  }

  void release(int first, int /*count*/) const override { mapped.reset(first / kPanelRows); }

  mutable std::bitset<kMatrices> mapped;
  mutable size_t most_mapped = 0;
};

TEST(PackedMatrices, LeaveNoPagesOfTheirFileMapped) {
  const GreedyFile file;
  std::deque<Matrix> matrices;
  Weights weights;
  for (int i = 0; i < GreedyFile::kMatrices; ++i) {
    const MatrixView view{.rows = kPanelRows, .cols = kBlockCols, .source = &file, .first_row = i * kPanelRows};
    weights.add(matrices.emplace_back(Matrix{view, "matrix", nullptr, true}));
  }
  ThreadPool pool(1);
  weights.load(pool);
  EXPECT_EQ(file.mapped.count(), 0);
  EXPECT_LT(file.most_mapped, GreedyFile::kMatrices / 4);
}

}  // namespace
}  // namespace sluice::cpu
