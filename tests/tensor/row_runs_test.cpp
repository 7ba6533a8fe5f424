#include "tensor/row_runs.h"

#include <gtest/gtest.h>

#include "support/failure.h"
#include "tensor/rows.h"

namespace sluice::test {
namespace {

TEST(RowRuns, EveryRangeHasTheWeightsOfItsRows) {
  constexpr int kRows = 1536, kCols = 256;
  constexpr RowRuns kRuns{.first = 128, .length = 256, .stride = 512};
  // With these bits every float is finite.
  std::vector<std::byte> bytes(size_t{kRows} * kCols * 3);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(0x30U | (random_bits(1, i) & 0xFU));

  using enum WeightFormat;
  for (const WeightFormat format : {bf16, fp8, fp8_block, nvfp4, int4, uint4, q4_k}) {
    Matrix whole{{.format = format,
                  .scale_dtype = format == nvfp4 ? DType::fp8 : DType::bf16,
                  .rows = kRows,
                  .cols = kCols,
                  .codes = bytes.data(),
                  .scales = &bytes[1000],
                  .scale = 3,
                  .group_cols = 64}};
    if (has_zero_points(format)) whole.zero_points = &bytes[2000];
    const Matrix part = rows_of(whole, kRuns);
    ASSERT_EQ(part.rows, kRows / 2);
    for (const auto& [first, count] : {std::pair{0, 768}, {200, 500}, {300, 1}}) {
      RowBuffer buffer;
      const Matrix range{read_rows(part, first, count, buffer)};
      for (int row = first; row < first + count; ++row) {
        ASSERT_EQ(dense_row(range, row - first), dense_row(whole, 128 + row + row / 256 * 256)) << name_of(format);
      }
    }
  }
}

TEST(RowRuns, BlocksOfScalesStayWhole) {
  const Matrix whole = synthetic_matrix("gates", WeightFormat::fp8_block, 128, 128, 1);
  EXPECT_THAT([&] { rows_of(whole, {0, 2, 4}); }, fails_with("gates cannot be split"));
}

}  // namespace
}  // namespace sluice::test
