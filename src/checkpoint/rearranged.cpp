#include "checkpoint/rearranged.h"

#include <algorithm>
#include <utility>

#include "tensor/coding.h"
#include "tensor/rows.h"

namespace sluice {
namespace {

// Writes `count` rows from as many columns of `from`, whose own rows are `stride` long.
template <typename Word>
void transpose(const std::byte* __restrict from, int64_t stride, int count, int64_t cols, std::byte* __restrict to) {
  for (int64_t col = 0; col < cols; ++col) {
    for (int row = 0; row < count; ++row) {
      memcpy(to + (row * cols + col) * sizeof(Word), from + (col * stride + row) * sizeof(Word), sizeof(Word));
    }
  }
}

class TransposedRows final : public RowSource {
 public:
  TransposedRows(Matrix stored, int rows_each) : stored_(std::move(stored)), rows_each_(rows_each) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    // A few rows at a time, since the lines being written may all fall into one set of the cache.
    constexpr int kBand = 8;
    const int64_t size = code_bits(stored_.format) / 8, row_bytes = stored_.row_bytes();
    buffer.resize(count * row_bytes);
    for (int row = first, band = 0; row < first + count; row += band) {
      const int within = row % rows_each_;
      band = std::min({kBand, first + count - row, rows_each_ - within});
      (size == 2 ? transpose<uint16_t>
                 : transpose<uint32_t>)(stored_.codes + (row - within) * row_bytes + within * size, rows_each_, band,
                                        stored_.cols, &buffer[(row - first) * row_bytes]);
    }
    return {.format = stored_.format, .rows = count, .cols = stored_.cols, .codes = buffer.data()};
  }

  // The rows of a run share their pages, which go with its last.
  void release(int first, int count) const override {
    const int start = first / rows_each_ * rows_each_, end = (first + count) / rows_each_ * rows_each_;
    release_rows(stored_, start, end - start);
  }

 private:
  Matrix stored_;
  int rows_each_;
};

class Mxfp4Rows final : public RowSource {
 public:
  Mxfp4Rows(int cols, StoredTensor codes, StoredTensor scales)
      : cols_(cols), codes_(std::move(codes)), scales_(std::move(scales)) {}

  // A block of WeightFormat::mxfp4 has its scale, and then columns j and j + 16 in byte j.
  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    MatrixView view{.format = WeightFormat::mxfp4, .rows = count, .cols = cols_};
    buffer.resize(view.code_bytes());
    view.codes = buffer.data();
    const std::byte* __restrict from = codes_.data.get() + blocks(first) * kCodeBytes;
    const std::byte* scales = scales_.data.get() + blocks(first);
    std::byte* __restrict to = buffer.data();
    for (int64_t block = 0; block < blocks(count); ++block, from += kCodeBytes, to += kCodeBytes) {
      *to++ = scales[block];
      for (int j = 0; j < kCodeBytes / 2; ++j) {
        const std::byte low = from[j], high = from[j + kCodeBytes / 2];
        to[2 * j] = (low & std::byte{0x0F}) | high << 4;
        to[2 * j + 1] = low >> 4 | (high & std::byte{0xF0});
      }
    }
    return view;
  }

  void release(int first, int count) const override {
    drop_pages(codes_.data.get() + blocks(first) * kCodeBytes, blocks(count) * kCodeBytes);
    drop_pages(scales_.data.get() + blocks(first), blocks(count));
  }

 private:
  static constexpr int kCodeBytes = kChunkCols / 2;

  int64_t blocks(int64_t rows) const { return rows * (cols_ / kChunkCols); }

  int cols_;
  StoredTensor codes_, scales_;
};

class TiledNvfp4Rows final : public RowSource {
 public:
  TiledNvfp4Rows(int cols, StoredTensor codes, StoredTensor scales)
      : cols_(cols), codes_(std::move(codes)), scales_(std::move(scales)) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    MatrixView view{.format = WeightFormat::nvfp4, .scale_dtype = DType::fp8, .rows = count, .cols = cols_};
    buffer.resize(view.bytes());
    const std::byte* from = codes_.data.get() + first * view.row_bytes();
    std::byte* scales = std::transform(from, from + view.code_bytes(), buffer.data(),
                                       [](std::byte pair) { return pair << 4 | pair >> 4; });
    view.codes = buffer.data();
    view.scales = scales;
    for (int row = first; row < first + count; ++row) {
      for (int group = 0; group < cols_ / kNvfp4Group; ++group) *scales++ = scales_.data.get()[place_of(row, group)];
    }
    return view;
  }

  void release(int first, int count) const override {
    drop_pages(codes_.data.get() + int64_t{first} * cols_ / 2, int64_t{count} * cols_ / 2);
  }

 private:
  // Within a tile, rows that lie 32 apart are neighbours.
  int64_t place_of(int64_t row, int group) const {
    const int64_t tile =
        row / kScaleTileRows * ceil_div(cols_ / kNvfp4Group, kScaleTileGroups) + group / kScaleTileGroups;
    const int64_t line = row % 32 * (kScaleTileRows / 32) + row % kScaleTileRows / 32;
    return (tile * kScaleTileRows + line) * kScaleTileGroups + group % kScaleTileGroups;
  }

  int cols_;
  StoredTensor codes_, scales_;
};

Matrix with_source(Matrix matrix, const std::shared_ptr<const RowSource>& source) {
  matrix.source = source.get();
  matrix.owner = source;
  matrix.file_backed = true;
  return matrix;
}

}  // namespace

Matrix from_transposed(Matrix stored, int rows_each) {
  Matrix matrix{{.format = stored.format, .rows = stored.rows, .cols = stored.cols}, stored.name};
  return with_source(std::move(matrix), std::make_shared<const TransposedRows>(std::move(stored), rows_each));
}

Matrix from_mxfp4_arrays(std::string name, int rows, int cols, StoredTensor codes, StoredTensor scales) {
  return with_source({{.format = WeightFormat::mxfp4, .rows = rows, .cols = cols}, std::move(name)},
                     std::make_shared<const Mxfp4Rows>(cols, std::move(codes), std::move(scales)));
}

Matrix from_tiled_nvfp4(std::string name, int rows, int cols, StoredTensor codes, StoredTensor scales) {
  return with_source(
      {{.format = WeightFormat::nvfp4, .scale_dtype = DType::fp8, .rows = rows, .cols = cols}, std::move(name)},
      std::make_shared<const TiledNvfp4Rows>(cols, std::move(codes), std::move(scales)));
}

}  // namespace sluice
