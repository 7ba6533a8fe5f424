#include "tensor/slices.h"

#include <algorithm>

#include "base/error.h"
#include "tensor/coding.h"
#include "tensor/rows.h"

namespace sluice {
namespace {

// How many columns share a scale, if that is not inside their block of codes.
int group_cols(const MatrixView& matrix) {
  switch (matrix.format) {
    case WeightFormat::fp8_block: return kFp8Block;
    case WeightFormat::nvfp4: return kNvfp4Group;
    default: return is_integer(matrix.format) ? matrix.group_cols : matrix.cols;
  }
}

int unit_cols(WeightFormat format) {
  if (format == WeightFormat::nvfp4) return kNvfp4Group;
  return is_integer(format) ? kChunkCols : stored_block(format).cols;
}

MatrixView narrowed(MatrixView matrix, int count) {
  if (!matrix.columns.is_identity()) matrix.columns.outer = matrix.columns.outer * count / matrix.cols;
  matrix.cols = count;
  matrix.group_cols = std::min(matrix.group_cols, count);
  matrix.codes = matrix.scales = matrix.zero_points = nullptr;
  return matrix;
}

// Of each of `rows` rows of `stride` bytes. Returns where the next array starts.
std::byte* copy_stretch(const std::byte* from, int64_t rows, int64_t stride, int64_t bytes, std::byte* to) {
  for (int64_t row = 0; row < rows; ++row) to = std::copy_n(from + row * stride, bytes, to);
  return to;
}

class Columns final : public RowSource {
 public:
  Columns(Matrix whole, int first, int count) : whole_(std::move(whole)), first_(first), count_(count) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    RowBuffer made;
    const MatrixView rows = read_rows(whole_, first, count, made);
    const int64_t groups = ceil_div(rows.cols, group_cols(rows)), scale_rows = rows.scale_count() / groups;
    const int64_t first_group = first_ / group_cols(rows), own_groups = ceil_div(count_, group_cols(rows));
    const int scale_size = size_of(rows.scale_dtype);
    MatrixView view = narrowed(rows, count_);
    buffer.resize(view.code_bytes() + scale_rows * own_groups * (scale_size + 1));

    // A shuffled row is stored as `inner` rows, each with a run for every outer index.
    const int pieces = rows.columns.is_identity() ? 1 : rows.columns.inner;
    const int64_t stride = rows.row_bytes() / pieces;
    view.codes = buffer.data();
    std::byte* next = copy_stretch(rows.codes + stride * first_ / rows.cols, int64_t{count} * pieces, stride,
                                   view.row_bytes() / pieces, buffer.data());
    if (scale_rows == 0) return view;
    view.scales = next;
    next = copy_stretch(rows.scales + first_group * scale_size, scale_rows, groups * scale_size,
                        own_groups * scale_size, next);
    if (!has_zero_points(rows.format)) return view;
    view.zero_points = next;
    copy_stretch(rows.zero_points + first_group, scale_rows, groups, own_groups, next);
    return view;
  }

  void release(int first, int count) const override { release_rows(whole_, first, count); }

 private:
  Matrix whole_;
  int first_, count_;
};

}  // namespace

Matrix row_slice(const Matrix& whole, int first, int count) {
  Matrix part = whole;
  part.name = format("{}[{}:{}]", whole.name, first, first + count);
  static_cast<MatrixView&>(part) = slice_rows(whole, first, count);
  return part;
}

bool can_slice_columns(const Matrix& whole, int first, int count) {
  const int group = group_cols(whole);
  if (whole.input_order || (first % group != 0 && first % group + count > group)) return false;
  const Shuffle& order = whole.columns;
  const auto cuts = [&](int unit) { return first % unit != 0 || count % unit != 0; };
  if (order.is_identity()) return !cuts(unit_cols(whole.format));
  const bool plain = order.first == 0 && order.outer * order.inner * order.run == whole.cols;
  return plain && !cuts(order.inner * order.run) && !cuts(order.inner * unit_cols(whole.format));
}

Matrix column_slice(const Matrix& whole, int first, int count) {
  if (!can_slice_columns(whole, first, count)) fail("{} cannot be cut at column {}", whole.name, first);
  Matrix part = whole;
  part.name = format("{}[:, {}:{}]", whole.name, first, first + count);
  static_cast<MatrixView&>(part) = narrowed(whole, count);
  if (whole.synthetic()) {
    part.seed = random_bits(whole.seed, first);
    return part;
  }
  part.first_row = 0;
  const auto source = std::make_shared<const Columns>(whole, first, count);
  part.source = source.get();
  part.owner = source;
  return part;
}

}  // namespace sluice
