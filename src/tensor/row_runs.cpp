#include "tensor/row_runs.h"

#include <algorithm>

#include "base/error.h"
#include "tensor/rows.h"

namespace sluice {
namespace {

class Gathered final : public RowSource {
 public:
  Gathered(Matrix whole, const RowRuns& runs) : whole_(std::move(whole)), runs_(runs) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    MatrixView view;
    RowBuffer made, scales, zero_points;
    buffer.clear();
    for_each_piece(first, count, [&](int origin, int rows) {
      const MatrixView piece = read_rows(whole_, origin, rows, made);
      if (buffer.empty()) view = piece;
      buffer.insert(buffer.end(), piece.codes, piece.codes + piece.code_bytes());
      scales.insert(scales.end(), piece.scales, piece.scales + piece.scale_bytes());
      zero_points.insert(zero_points.end(), piece.zero_points, piece.zero_points + piece.zero_point_bytes());
    });
    buffer.insert(buffer.end(), scales.begin(), scales.end());
    buffer.insert(buffer.end(), zero_points.begin(), zero_points.end());
    view.rows = count;
    view.codes = buffer.data();
    view.scales = scales.empty() ? nullptr : view.codes + view.code_bytes();
    view.zero_points = zero_points.empty() ? nullptr : view.scales + scales.size();
    return view;
  }

  void release(int first, int count) const override {
    for_each_piece(first, count, [&](int origin, int rows) { release_rows(whole_, origin, rows); });
  }

 private:
  void for_each_piece(int first, int count, const auto& visit) const {
    for (int row = first; row < first + count;) {
      const int within = row % runs_.length, rows = std::min(runs_.length - within, first + count - row);
      visit(runs_.first + row / runs_.length * runs_.stride + within, rows);
      row += rows;
    }
  }

  Matrix whole_;
  RowRuns runs_;
};

}  // namespace

Matrix rows_of(const Matrix& whole, const RowRuns& runs) {
  const auto cuts_block = [](int rows) { return rows % kFp8Block != 0; };
  if (whole.format == WeightFormat::fp8_block &&
      std::ranges::any_of(std::array{runs.first, runs.length, runs.stride}, cuts_block)) {
    fail("{} cannot be split, since its parts share blocks of scales; use a release that leaves it unquantised",
         whole.name);
  }
  const int count = whole.rows / runs.stride;
  Matrix part = whole;
  part.name = format("{}[{}::{}]", whole.name, runs.first, runs.stride);
  MatrixView& view = part;
  view = slice_rows(whole, runs.first * count, runs.length * count);
  if (whole.synthetic()) return part;  // random rows are as good in any order

  const auto source = std::make_shared<Gathered>(whole, runs);
  view.codes = view.scales = view.zero_points = nullptr;
  view.first_row = 0;
  view.source = source.get();
  part.owner = source;
  return part;
}

}  // namespace sluice
