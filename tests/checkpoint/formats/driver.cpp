// weights_driver MODEL file NAME: prints one of a model's small files.
// weights_driver MODEL weights QUANTIZATION: answers lines of "matrix MODULE ROWS COLS", "transposed MODULE ROWS COLS",
// "stack TENSOR COUNT ROWS COLS" (transposed too), "vector TENSOR SIZE..." and "finish" with the weights, as raw
// floats.
#include <algorithm>
#include <iostream>
#include <iterator>
#include <sstream>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "tensor/rows.h"

namespace sluice {
namespace {

void print(const std::vector<float>& values) {
  std::cout.write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * 4);
}

// As a back end reads it: some rows at a time, which are then released.
void print(const Matrix& matrix) {
  constexpr int kRows = 13;
  RowBuffer buffer;
  for (int first = 0; first < matrix.rows; first += kRows) {
    const int count = std::min(kRows, matrix.rows - first);
    Matrix rows = matrix;
    static_cast<MatrixView&>(rows) = read_rows(matrix, first, count, buffer);
    for (int row = 0; row < count; ++row) print(dense_row(rows, row));
    release_rows(matrix, first, count);
  }
}

void answer(Checkpoint& checkpoint) {
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string action, name;
    words >> action >> name;
    const TensorShape shape(std::istream_iterator<int64_t>(words), {});
    const std::vector<int> sizes(shape.begin(), shape.end());
    if (action == "matrix" || action == "transposed") {
      print(checkpoint.matrix(name, {.rows = sizes[0], .cols = sizes[1], .transposed = action == "transposed"}));
    }
    if (action == "stack") {
      print(checkpoint.stack(name, sizes[0], {.rows = sizes[1], .cols = sizes[2], .transposed = true}).value());
    }
    if (action == "vector") print(checkpoint.vector(name, {shape}));
    if (action == "finish") checkpoint.finish();
  }
}

}  // namespace
}  // namespace sluice

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape): any other exception should crash the test
  if (count != 4) return 2;
  try {
    const sluice::ModelFiles files(arguments[1]);
    if (std::string_view(arguments[2]) == "file") {
      std::cout << files.read(arguments[3]);
    } else {
      sluice::answer(*open_checkpoint(files, files.config(), {.quantization = arguments[3]}));
    }
  } catch (const sluice::Error& error) {
    std::cerr << error.what();
    return 1;
  }
}
