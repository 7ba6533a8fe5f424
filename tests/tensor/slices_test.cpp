#include "tensor/slices.h"

#include <gtest/gtest.h>

#include "tensor/rows.h"

namespace sluice::test {
namespace {

constexpr int kRows = 300, kCols = 1024;

Matrix stored(WeightFormat format, int group_cols = 64) {
  // With these bits every float is finite.
  static const auto bytes = [] {
    std::vector<std::byte> all(size_t{kRows} * kCols * 4);
    for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<std::byte>(0x30U | (random_bits(1, i) & 0xFU));
    return all;
  }();
  Matrix matrix{{.format = format,
                 .scale_dtype = format == WeightFormat::nvfp4 ? DType::fp8 : DType::bf16,
                 .rows = kRows,
                 .cols = kCols,
                 .codes = bytes.data(),
                 .scales = &bytes[1000],
                 .scale = 3,
                 .group_cols = is_integer(format) ? group_cols : 0}};
  if (has_zero_points(format)) matrix.zero_points = &bytes[2000];
  return matrix;
}

// Of rows that start and end inside blocks of FP8 scales, read at once.
void expect_columns(const Matrix& whole, int first, int count) {
  ASSERT_TRUE(can_slice_columns(whole, first, count));
  const Matrix part = column_slice(row_slice(whole, 100, 200), first, count);
  ASSERT_EQ(part.format, whole.format);
  RowBuffer buffer;
  const Matrix rows{read_rows(part, 20, 150, buffer)};
  for (int row = 0; row < rows.rows; row += 7) {
    const std::vector<float> all = dense_row(whole, 120 + row);
    ASSERT_EQ(dense_row(rows, row), std::vector(all.begin() + first, all.begin() + first + count));
  }
}

TEST(Slices, KeepTheValuesOfEveryFormat) {
  for (size_t format = 0; format < kWeightFormatNames.size(); ++format) {
    SCOPED_TRACE(kWeightFormatNames[format]);
    expect_columns(stored(static_cast<WeightFormat>(format)), 256, 512);
  }
}

TEST(Slices, MayLieWithinOneGroup) {
  expect_columns(stored(WeightFormat::fp8_block), 192, 64);
  expect_columns(stored(WeightFormat::uint8, kCols), 512, 256);
}

TEST(Slices, FollowShuffledColumns) {
  for (const WeightFormat format : {WeightFormat::q8_0, WeightFormat::q4_k}) {
    Matrix whole = stored(format);
    whole.columns = {.outer = 4, .inner = 2, .run = 128};
    expect_columns(whole, 512, 512);
    EXPECT_EQ(can_slice_columns(whole, 256, 256), format == WeightFormat::q8_0);
  }
}

TEST(Slices, LeaveGroupsWhole) {
  EXPECT_FALSE(can_slice_columns(stored(WeightFormat::fp8_block), 64, 128));
  EXPECT_FALSE(can_slice_columns(stored(WeightFormat::nvfp4), 0, 8));
  EXPECT_FALSE(can_slice_columns(stored(WeightFormat::int4), 32, 64));
  EXPECT_FALSE(can_slice_columns(stored(WeightFormat::q4_k), 0, 128));
  Matrix sorted = stored(WeightFormat::int4);
  sorted.input_order = std::make_shared<const std::vector<int32_t>>(kCols);
  EXPECT_FALSE(can_slice_columns(sorted, 0, 512));
}

}  // namespace
}  // namespace sluice::test
