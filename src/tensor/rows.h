#pragma once

#include <vector>

#include "tensor/matrix.h"

// Reading a matrix a few rows at a time, which is how every back end packs it.
namespace sluice {

// Holds the rows that a source makes. Reuse one for many reads.
using RowBuffer = std::vector<std::byte>;

// Makes rows on demand where a file's own layout is not a WeightFormat's: transposed, shuffled or not yet quantised. No
// converted copy of a whole matrix ever exists. Many threads may call it at once.
class RowSource {
 public:
  virtual ~RowSource() = default;

  // A view of these rows that has no source. Its `scale` is replaced by the matrix's.
  virtual MatrixView read(int first, int count, RowBuffer& buffer) const = 0;

  // Drops the pages of the file that these rows were made from.
  virtual void release(int first, int count) const = 0;
};

// These rows as a matrix of their own. Reads nothing.
MatrixView slice_rows(MatrixView matrix, int first, int count);

// The same without a `source`, so that its accessors work. It may point into `buffer`, and may be synthetic.
MatrixView read_rows(const MatrixView& matrix, int first, int count, RowBuffer& buffer);

// Unmaps the file's pages behind rows that have been packed. They stay in the page cache, and can be read again.
void release_rows(const Matrix& matrix, int first, int count);

// The same for bytes of a read-only mapping.
void drop_pages(const std::byte* start, int64_t bytes);

// Writes the weights of a row, in the order of the view's columns.
void dense_row(const MatrixView& matrix, int row, float* weights);

// The weights of a row in the order of the input's elements, which differs under an `input_order`.
std::vector<float> dense_row(const Matrix& matrix, int row);

}  // namespace sluice
