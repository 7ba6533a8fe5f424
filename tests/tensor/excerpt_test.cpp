#include "tensor/excerpt.h"

#include <gtest/gtest.h>

#include <cmath>

#include "tensor/rows.h"

namespace sluice {
namespace {

constexpr int kRows = 40;
constexpr int kCols = 64;

// Each row is uniform within its own power of two, from 1/512 to 4.
Matrix graded() {
  const auto weights = std::make_shared<std::vector<float>>();
  for (int i = 0; i < kRows * kCols; ++i) {
    weights->push_back(std::ldexp(static_cast<float>(random_bits(1, i) >> 40) * 0x1p-23F - 1, i / kCols % 12 - 9));
  }
  const auto* codes = reinterpret_cast<const std::byte*>(weights->data());
  return {{.format = WeightFormat::f32, .rows = kRows, .cols = kCols, .codes = codes}, "graded", weights};
}

TEST(Excerpt, ColumnsAreExact) {
  const Matrix whole = graded();
  const std::vector<float> row = dense_row(whole, 7);
  EXPECT_EQ(dense_row(columns_of(whole, 16, 32), 7), std::vector(&row[16], &row[48]));
}

// E2M1's widest gap is a third of its range. Rounding to it leaves an error of about a tenth.
TEST(Excerpt, CoarseWeightsAreTheNearestOfFourBits) {
  const Matrix whole = graded();
  const Matrix coarse = coarsened(whole, 10, 25);
  ASSERT_EQ(coarse.rows, 15);
  EXPECT_EQ(coarse.bytes(), 15 * kCols * 9 / 16);
  double squares = 0;
  for (int row = 0; row < coarse.rows; ++row) {
    const int source = row < 10 ? row : row + 25;
    const std::vector<float> got = dense_row(coarse, row);
    const std::vector<float> want = dense_row(whole, source);
    for (int c = 0; c < kCols; ++c) {
      const double error = std::ldexp(got[c] - want[c], 9 - source % 12);
      EXPECT_LE(std::abs(error), 17.0 / 16 / 6);
      squares += error * error / (coarse.rows * kCols);
    }
  }
  EXPECT_LE(std::sqrt(3 * squares), 0.11);
}

TEST(Excerpt, FourBitRowsAreCopied) {
  RowBuffer buffer;
  const Matrix stored{read_rows(coarsened(graded()), 0, kRows, buffer), "stored"};
  EXPECT_EQ(coarsened(stored).codes, stored.codes);
  EXPECT_EQ(dense_row(coarsened(stored, 3, 30), 4), dense_row(stored, 34));
}

}  // namespace
}  // namespace sluice
