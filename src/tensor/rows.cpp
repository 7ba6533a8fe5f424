#include "tensor/rows.h"

#include <sys/mman.h>
#include <unistd.h>

#include "tensor/coding.h"

namespace sluice {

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
  rows.scale *= matrix.scale;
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
  if (!is_coded(view.format)) {
    for (int c = 0; c < view.cols; ++c) weights[c] = view.weight(0, c);
    return;
  }
  const Coding coding = coding_of(view);
  std::vector<Chunk> chunks(view.cols / kChunkCols);
  unpack_chunks(view, 0, 0, static_cast<int>(chunks.size()), chunks.data());
  for (int c = 0; c < view.cols; ++c) {
    weights[c] = chunks[c / kChunkCols].value(coding, c % kChunkCols) * view.row_scale(0);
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
