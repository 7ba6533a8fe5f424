#include "tensor/rows.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "tensor/coding.h"

namespace sluice {
namespace {

// With the format known, the view's accessors fold into a tight loop.
template <WeightFormat kFormat>
[[gnu::flatten]] void float_row(MatrixView row, float* weights) {
  row.format = kFormat;
  const float row_scale = row.row_scale(0);
  const int group = kFormat == WeightFormat::nvfp4 ? kNvfp4Group : kFp8Block;
  for (int first = 0; first < row.cols; first += group) {
    const float group_scale = row.group_scale(0, first);
    const int end = std::min(first + group, row.cols);
    for (int c = first; c < end; ++c) weights[c] = row.code_value(0, c) * group_scale * row_scale;
  }
}

void coded_row(const MatrixView& row, float* weights) {
  const Coding coding = coding_of(row);
  const float row_scale = row.row_scale(0);
  std::vector<Chunk> chunks(row.cols / kChunkCols);
  unpack_chunks(row, 0, 0, static_cast<int>(chunks.size()), chunks.data());
  for (const Chunk& chunk : chunks) {
    for (int c = 0; c < kChunkCols; ++c) *weights++ = chunk.value(coding, c) * row_scale;
  }
}

}  // namespace

MatrixView slice_rows(MatrixView matrix, int first, int count) {
  MatrixView before = matrix;
  before.rows = first;
  matrix.rows = count;
  if (matrix.codes == nullptr) {
    matrix.first_row += first;
    return matrix;
  }
  matrix.codes += before.code_bytes();
  matrix.zero_points += before.zero_point_bytes();
  if (matrix.format == WeightFormat::fp8_block) {
    before.rows = (matrix.first_row + first) / kFp8Block * kFp8Block;
    before.first_row = 0;
    matrix.first_row = (matrix.first_row + first) % kFp8Block;
  }
  matrix.scales += before.scale_bytes();
  return matrix;
}

MatrixView read_rows(const MatrixView& matrix, int first, int count, RowBuffer& buffer) {
  if (matrix.source == nullptr) return slice_rows(matrix, first, count);
  MatrixView rows = matrix.source->read(matrix.first_row + first, count, buffer);
  rows.scale = matrix.scale;
  return rows;
}

void drop_pages(const std::byte* start, int64_t bytes) {
  if (bytes == 0) return;
  const uintptr_t lead = reinterpret_cast<uintptr_t>(start) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(start - lead), lead + bytes, MADV_DONTNEED);
}

void release_rows(const Matrix& matrix, int first, int count) {
  if (!matrix.file_backed) return;
  if (matrix.source != nullptr) return matrix.source->release(matrix.first_row + first, count);
  const MatrixView rows = slice_rows(matrix, first, count);
  drop_pages(rows.codes, rows.code_bytes());
  drop_pages(rows.scales, rows.scale_bytes());
  drop_pages(rows.zero_points, rows.zero_point_bytes());
}

void dense_row(const MatrixView& matrix, int row, float* weights) {
  RowBuffer buffer;
  const MatrixView view = read_rows(matrix, row, 1, buffer);
  switch (view.format) {
    case WeightFormat::f32: return float_row<WeightFormat::f32>(view, weights);
    case WeightFormat::f16: return float_row<WeightFormat::f16>(view, weights);
    case WeightFormat::bf16: return float_row<WeightFormat::bf16>(view, weights);
    case WeightFormat::fp8: return float_row<WeightFormat::fp8>(view, weights);
    case WeightFormat::fp8_block: return float_row<WeightFormat::fp8_block>(view, weights);
    case WeightFormat::nvfp4: return float_row<WeightFormat::nvfp4>(view, weights);
    default: return coded_row(view, weights);
  }
}

std::vector<float> dense_row(const Matrix& matrix, int row) {
  std::vector<float> sorted(matrix.cols);
  dense_row(matrix, row, sorted.data());
  if (!matrix.input_order) return sorted;
  std::vector<float> weights(matrix.cols);
  for (int c = 0; c < matrix.cols; ++c) weights[(*matrix.input_order)[c]] = sorted[c];
  return weights;
}

}  // namespace sluice
