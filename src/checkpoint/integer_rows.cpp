#include "checkpoint/integer_rows.h"

#include <algorithm>

#include "tensor/rows.h"

namespace sluice {
namespace {

using Layout = IntegerTensors::Layout;

uint32_t word_at(const StoredTensor& tensor, int64_t index) {
  return load_unaligned<uint32_t>(tensor.data.get() + 4 * index);
}

// The nibble of an AWQ word that holds its `row`.
constexpr int awq_nibble(int row) { return row % 8 / 2 + row % 2 * 4; }

// Afterwards nibble j of word i is what nibble i of word j was (Warren, Hacker's Delight, 7-3).
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  constexpr std::array<uint32_t, 3> kLowHalves{0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
#pragma GCC unroll 3
  for (int level = 0; level < 3; ++level) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if ((i >> level & 1) != 0) continue;
      const uint32_t swapped = (words[i] >> (4 << level) ^ words[i + (1 << level)]) & kLowHalves[level];
      words[i + (1 << level)] ^= swapped;
      words[i] ^= swapped << (4 << level);
    }
  }
}

// Rows [first, end) of a matrix whose columns are stored one after another, and where they go.
struct Band {
  const std::byte* from;
  int64_t all_rows;
  int first, end;
  std::byte* to;
  int64_t row_bytes;
};

void transpose_gptq(Band band) {
  for (int64_t word = 0; word < band.row_bytes / 4; ++word) {
    for (int row = band.first; row < band.end; ++row) {
      memcpy(band.to + (row - band.first) * band.row_bytes + 4 * word, band.from + 4 * (word * band.all_rows + row), 4);
    }
  }
}

[[gnu::flatten]] void transpose_awq(Band band) {
  for (int64_t word = 0; word < band.row_bytes / 4; ++word) {
    for (int row = band.first / 8 * 8; row < band.end; row += 8) {
      std::array<uint32_t, 8> eight{};
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) memcpy(&eight[i], band.from + ((8 * word + i) * band.all_rows + row) / 2, 4);
      transpose_nibbles(eight);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        if (row + i < band.first || row + i >= band.end) continue;
        memcpy(band.to + (row + i - band.first) * band.row_bytes + 4 * word, &eight[awq_nibble(i)], 4);
      }
    }
  }
}

class IntegerRows final : public RowSource {
 public:
  IntegerRows(const Matrix& matrix, IntegerTensors tensors)
      : whole_(matrix), order_(matrix.input_order), tensors_(std::move(tensors)), bits_(code_bits(matrix.format)) {}

  MatrixView read(int first, int count, RowBuffer& buffer) const override {
    MatrixView view = whole_;
    view.rows = count;
    buffer.resize(view.bytes() + view.row_bytes());
    std::byte* codes = buffer.data();
    std::byte* scales = codes + view.code_bytes();
    std::byte* zero_points = scales + view.scale_bytes();
    read_codes(first, count, codes);
    for (int row = 0; order_ && row < count; ++row) sort_columns(codes + row * view.row_bytes(), &buffer[view.bytes()]);

    const int size = size_of(view.scale_dtype);
    for (int group = 0; group < groups(); ++group) {
      for (int row = 0; row < count; ++row) {
        const int64_t to = int64_t{row} * groups() + group;
        memcpy(scales + to * size, tensors_.scales.data.get() + scale_index(first + row, group) * size, size);
        if (has_zero_points(view.format)) zero_points[to] = static_cast<std::byte>(zero_point(first + row, group));
      }
    }
    view.codes = codes;
    view.scales = scales;
    view.zero_points = zero_points;
    return view;
  }

  // Transposed rows share their pages with all the others, so those go with the last.
  void release(int first, int count) const override {
    const bool last = first + count == whole_.rows;
    if (!is_transposed()) {
      drop_pages(tensors_.codes.data.get() + first * whole_.row_bytes(), count * whole_.row_bytes());
    } else if (last) {
      drop_pages(tensors_.codes.data.get(), whole_.code_bytes());
    }
    if (last) drop_pages(tensors_.scales.data.get(), tensors_.scales.elements * size_of(whole_.scale_dtype));
  }

 private:
  bool is_transposed() const { return tensors_.layout < Layout::packed; }
  int groups() const { return ceil_div(whole_.cols, whole_.group_cols); }

  int64_t scale_index(int64_t row, int64_t group) const {
    if (tensors_.scales.elements == 1) return 0;
    return is_transposed() ? group * whole_.rows + row : row * groups() + group;
  }

  uint32_t zero_point(int row, int group) const {
    if (tensors_.layout == Layout::signed_bytes) {
      return static_cast<uint32_t>(tensors_.zeros.data.get()[scale_index(row, group)]) ^ 0x80;
    }
    const int per_word = 32 / bits_;
    const int64_t word = is_transposed() ? int64_t{group} * (whole_.rows / per_word) + row / per_word
                                         : int64_t{row / per_word} * groups() + group;
    const int place = tensors_.layout == Layout::awq ? awq_nibble(row) : row % per_word;
    return ((word_at(tensors_.zeros, word) >> (place * bits_)) + (tensors_.layout == Layout::gptq)) &
           ((1U << bits_) - 1);
  }

  void read_codes(int first, int count, std::byte* codes) const {
    const int64_t row_bytes = whole_.row_bytes();
    if (!is_transposed()) {
      const std::byte flip{tensors_.layout == Layout::signed_bytes ? uint8_t{0x80} : uint8_t{0}};
      const std::byte* from = tensors_.codes.data.get() + first * row_bytes;
      std::transform(from, from + count * row_bytes, codes, [flip](std::byte code) { return code ^ flip; });
      return;
    }
    // A few rows at a time, since the lines being written may all fall into one set of the cache.
    constexpr int kBand = 16;
    const auto transpose = tensors_.layout == Layout::awq ? transpose_awq : transpose_gptq;
    for (int start = first, end = 0; start < first + count; start = end) {
      end = std::min(first + count, (start / kBand + 1) * kBand);
      transpose({tensors_.codes.data.get(), whole_.rows, start, end, codes + (start - first) * row_bytes, row_bytes});
    }
  }

  void sort_columns(std::byte* row, std::byte* scratch) const {
    const int32_t* order = order_->data();
    const int64_t bytes = whole_.row_bytes();
    memcpy(scratch, row, bytes);
    const auto nibble = [&](uint32_t col) { return scratch[col / 2] >> (col % 2 * 4) & std::byte{15}; };
    for (int64_t i = 0; i < bytes; ++i) {
      row[i] = bits_ == 8 ? scratch[order[i]] : nibble(order[2 * i]) | nibble(order[2 * i + 1]) << 4;
    }
  }

  MatrixView whole_;
  std::shared_ptr<const std::vector<int32_t>> order_;
  IntegerTensors tensors_;
  int bits_;
};

}  // namespace

void attach_integers(Matrix& matrix, IntegerTensors tensors) {
  const auto source = std::make_shared<const IntegerRows>(matrix, std::move(tensors));
  matrix.source = source.get();
  matrix.owner = source;
  matrix.file_backed = true;
}

}  // namespace sluice
