#include "checkpoint/gguf/rows.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "tensor/coding.h"
#include "tensor/rows.h"

namespace sluice::gguf {
namespace {

MatrixView empty_view(const Part& part, int rows) {
  MatrixView view{.format = part.tensor.format, .rows = rows, .cols = part.tensor.cols};
  if (view.format == WeightFormat::nvfp4) view.scale_dtype = DType::fp8;
  if (is_coded(view.format)) view.columns = part.column_order;  // a run may be half a block, which cannot be moved
  return view;
}

// GGUF's byte j of a group holds columns j and j + 8. It reads the scale 0x7F as 0, and has no sign.
void convert_nvfp4_block(const std::byte* block, std::byte* codes, std::byte* scales) {
  for (int group = 0; group < 4; ++group) {
    const std::byte scale = block[group] & std::byte{0x7F};
    scales[group] = scale == std::byte{0x7F} ? std::byte{0} : scale;
    const std::byte* split = block + 4 + 8 * group;
    for (int j = 0; j < 4; ++j) {
      codes[8 * group + j] = (split[2 * j] & std::byte{0x0F}) | split[2 * j + 1] << 4;
      codes[8 * group + 4 + j] = split[2 * j] >> 4 | (split[2 * j + 1] & std::byte{0xF0});
    }
  }
}

class Reordered final : public RowSource {
 public:
  Reordered(const Part& part, std::shared_ptr<const File> file) : part_(part), file_(std::move(file)) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    MatrixView view = empty_view(part_, count);
    buffer.resize(view.bytes());
    std::byte* codes = buffer.data();
    std::byte* scales = codes + view.code_bytes();
    view.codes = codes;
    const bool nvfp4 = view.format == WeightFormat::nvfp4;
    if (nvfp4) view.scales = scales;

    const StoredBlock block = part_.tensor.block();
    const Shuffle columns = is_coded(view.format) ? Shuffle{} : part_.column_order;
    const int run = nvfp4 ? block.cols : columns.is_identity() ? view.cols : columns.run;
    const int64_t run_bytes = view.row_bytes() / (view.cols / run);
    for (int row = first; row < first + count; ++row) {
      for (int col = 0; col < view.cols; col += run, codes += run_bytes) {
        const std::byte* from = stored_row(row) + int64_t{columns.stored(col)} / block.cols * block.bytes;
        if (nvfp4) {
          convert_nvfp4_block(from, codes, std::exchange(scales, scales + run / kNvfp4Group));
        } else {
          memcpy(codes, from, run_bytes);
        }
      }
    }
    return view;
  }

  void release(int first, int count) const override {
    // Single rows move only within a head, so all of them count as one run.
    const int run = part_.row_order.is_identity() || part_.row_order.run == 1 ? part_.rows : part_.row_order.run;
    for (int row = first, end = 0; row < first + count; row = end) {
      end = std::min(first + count, (row / run + 1) * run);
      drop_pages(row_at(run == part_.rows ? row : part_.row_order.stored(row)), (end - row) * part_.tensor.row_bytes());
    }
  }

 private:
  const std::byte* row_at(int row) const {
    return part_.tensor.data + (part_.first_row + row) * part_.tensor.row_bytes();
  }
  const std::byte* stored_row(int row) const { return row_at(part_.row_order.stored(row)); }

  Part part_;
  std::shared_ptr<const File> file_;
};

// Rows that are worked out as floats.
class Computed final : public RowSource {
 public:
  using Compute = std::function<void(int first, int count, float* rows)>;

  Computed(const MatrixView& shape, Compute compute) : shape_(shape), compute_(std::move(compute)) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    std::vector<float> rows(int64_t{count} * shape_.cols);
    compute_(first, count, rows.data());
    MatrixView view = shape_;
    view.rows = count;
    buffer.resize(view.code_bytes());
    view.codes = buffer.data();
    if (view.format == WeightFormat::f32) {
      memcpy(buffer.data(), rows.data(), buffer.size());
      return view;
    }
    for (size_t i = 0; i < rows.size(); ++i) {
      const uint16_t bits = to_bf16(rows[i]);
      memcpy(&buffer[i * sizeof bits], &bits, sizeof bits);
    }
    return view;
  }

  void release(int /*first*/, int /*count*/) const override {}

 private:
  MatrixView shape_;
  Compute compute_;
};

Matrix computed(std::string name, MatrixView shape, Computed::Compute compute) {
  const auto source = std::make_shared<const Computed>(shape, std::move(compute));
  shape.source = source.get();
  return {shape, std::move(name), source};
}

}  // namespace

Matrix matrix_of(const Part& part, std::shared_ptr<const File> file, std::string name) {
  const WeightFormat format = part.tensor.format;
  const int least_run = is_coded(format) ? coding_of(format).span_cols : part.tensor.block().cols;
  if (!part.column_order.is_identity() && part.column_order.run % least_run != 0) {
    file->refuse(name, "has value heads that end inside a block of " + std::string(name_of(format)));
  }
  Matrix matrix{empty_view(part, part.rows), std::move(name), file, true};
  const bool columns_stay = is_coded(format) || part.column_order.is_identity();
  if (format != WeightFormat::nvfp4 && part.row_order.is_identity() && columns_stay) {
    matrix.codes = part.tensor.data + part.first_row * part.tensor.row_bytes();
  } else {
    const auto source = std::make_shared<const Reordered>(part, std::move(file));
    matrix.source = source.get();
    matrix.owner = source;
  }
  return matrix;
}

std::vector<float> finite_values(const Tensor& tensor, const std::shared_ptr<const File>& file,
                                 const std::string& name) {
  const int rows = tensor.rows * tensor.count;
  const Matrix matrix = matrix_of({.tensor = tensor, .rows = rows}, file, name);
  std::vector<float> values(tensor.elements());
  for (int row = 0; row < rows; ++row) dense_row(matrix, row, &values[int64_t{row} * tensor.cols]);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    file->refuse(name, "holds a value that is not finite, so the file is damaged; download it again");
  }
  return values;
}

Matrix joined_by_head(Matrix keys, Matrix values, int heads) {
  const int key_rows = keys.cols, value_rows = values.rows / heads, cols = values.cols;
  const bool wide = keys.format == WeightFormat::f32 || keys.format == WeightFormat::f16;
  const MatrixView shape{
      .format = wide ? WeightFormat::f32 : WeightFormat::bf16, .rows = heads * (key_rows + value_rows), .cols = cols};
  std::string name = keys.name;
  return computed(std::move(name), shape,
                  [=, keys = std::move(keys), values = std::move(values)](int first, int count, float* rows) {
                    std::vector<float> column(key_rows);
                    for (int row = first, run = 1; row < first + count; row += run, rows += int64_t{run} * cols) {
                      const int head = row / (key_rows + value_rows), within = row % (key_rows + value_rows);
                      run = within < key_rows ? std::min(key_rows - within, first + count - row) : 1;
                      if (within >= key_rows) dense_row(values, head * value_rows + within - key_rows, rows);
                      for (int col = 0; within < key_rows && col < cols; ++col) {
                        dense_row(keys, head * cols + col, column.data());
                        for (int i = 0; i < run; ++i) rows[int64_t{i} * cols + col] = column[within + i];
                      }
                    }
                  });
}

Matrix difference_of_halves(Matrix both) {
  const MatrixView shape{.format = WeightFormat::f32, .rows = both.rows / 2, .cols = both.cols};
  std::string name = both.name;
  return computed(std::move(name), shape, [both = std::move(both)](int first, int count, float* rows) {
    for (int row = first; row < first + count; ++row, rows += both.cols) {
      std::ranges::transform(dense_row(both, row), dense_row(both, both.rows / 2 + row), rows, std::minus());
    }
  });
}

}  // namespace sluice::gguf
