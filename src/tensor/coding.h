#pragma once

#include "tensor/matrix.h"

// The one description of every coded format, from which back ends pack:
//
//   weight = row_scale * (scale * group_scale * (level(code) - zero_point) - offset * group_offset)
//
// `scale`, `offset` and `zero_point` hold for a span of a row. The two group factors are small integers that hold for
// 16 or 32 columns; they are 1 in a format with one level of scales.
namespace sluice {

// Coded rows are read in chunks of this many columns.
constexpr int kChunkCols = 32;

// GGUF's blocks of 256 count as two spans, so that heads of 128 columns can be put back in order.
constexpr int kMaxSpanCols = 128;

enum class Levels : uint8_t { linear, iq4, e2m1, iq2, iq3_xxs, iq3_s };

// The integer that a code stands for. E2M1 is doubled.
SLUICE_PORTABLE constexpr int level(Levels levels, int code) {
  constexpr auto byte = [](uint64_t low, uint64_t high, int i) {
    return static_cast<int8_t>((i < 8 ? low : high) >> (i % 8 * 8));
  };
  switch (levels) {
    case Levels::iq4: return byte(0xF6EADDCFBFAD9881, 0x7159453526190D01, code);
    case Levels::e2m1: return byte(0x0C08060403020100, 0xF4F8FAFCFDFEFF00, code);
    case Levels::iq2: return byte(0x00D5E7F8002B1908, 0, code);
    case Levels::iq3_xxs: return byte(0x3E342C241C140C04, 0xC2CCD4DCE4ECF4FC, code);
    case Levels::iq3_s: return byte(0x0F0D0B0907050301, 0xF1F3F5F7F9FBFDFF, code);
    default: return code;
  }
}

struct Coding {
  enum class Shift : uint8_t {
    fixed,       // zero_point is `zero` everywhere, and offset is 0
    zero_point,  // each span has its own zero_point, and offset is 0
    offset,      // zero_point is 0
  };

  int bits = 4;  // of a code
  Levels levels = Levels::linear;
  Shift shift = Shift::fixed;
  int zero = 0;
  int span_cols = kChunkCols;      // 32, 64 or 128
  DType scale_dtype = DType::f16;  // holds `scale` and `offset` exactly
  int group_cols = kChunkCols;     // 16 or 32
  int group_bits = 0;              // that each group factor needs, or 0 if both are 1
  bool signed_groups = false;      // group_scale can be negative

  bool operator==(const Coding&) const = default;
};

// An integer format's spans and scales are its matrix's: here they are those of the usual release.
SLUICE_PORTABLE constexpr Coding coding_of(WeightFormat format) {
  using Shift = Coding::Shift;
  constexpr auto two_level = [](Coding coding, int group_cols, int group_bits, bool is_signed = false) {
    coding.span_cols = kMaxSpanCols;
    coding.group_cols = group_cols;
    coding.group_bits = group_bits;
    coding.signed_groups = is_signed;
    return coding;
  };
  switch (format) {
    case WeightFormat::int4: return {.bits = 4, .zero = 8, .span_cols = kMaxSpanCols};
    case WeightFormat::uint4: return {.bits = 4, .shift = Shift::zero_point, .span_cols = kMaxSpanCols};
    case WeightFormat::int8: return {.bits = 8, .zero = 128, .span_cols = kMaxSpanCols};
    case WeightFormat::uint8: return {.bits = 8, .shift = Shift::zero_point, .span_cols = kMaxSpanCols};
    case WeightFormat::q4_0: return {.bits = 4, .zero = 8};
    case WeightFormat::q4_1: return {.bits = 4, .shift = Shift::offset};
    case WeightFormat::q5_0: return {.bits = 5, .zero = 16};
    case WeightFormat::q5_1: return {.bits = 5, .shift = Shift::offset};
    case WeightFormat::q8_0: return {.bits = 8, .zero = 128};
    case WeightFormat::q2_k: return two_level({.bits = 2, .shift = Shift::offset}, 16, 4);
    case WeightFormat::q3_k: return two_level({.bits = 3, .zero = 4}, 16, 6, true);
    case WeightFormat::q4_k: return two_level({.bits = 4, .shift = Shift::offset}, 32, 6);
    case WeightFormat::q5_k: return two_level({.bits = 5, .shift = Shift::offset}, 32, 6);
    case WeightFormat::q6_k: return two_level({.bits = 6, .zero = 32}, 16, 8, true);
    case WeightFormat::iq2_xxs: return two_level({.bits = 3, .levels = Levels::iq2}, 32, 5);
    case WeightFormat::iq2_xs:
    case WeightFormat::iq2_s: return two_level({.bits = 3, .levels = Levels::iq2}, 16, 5);
    case WeightFormat::iq3_xxs: return two_level({.levels = Levels::iq3_xxs}, 32, 5);
    case WeightFormat::iq3_s: return two_level({.levels = Levels::iq3_s}, 32, 5);
    case WeightFormat::iq4_nl: return {.levels = Levels::iq4};
    case WeightFormat::iq4_xs: return two_level({.levels = Levels::iq4}, 32, 6, true);
    default: return {.levels = Levels::e2m1, .scale_dtype = DType::bf16};
  }
}

// IQ2 and IQ3 take the magnitudes of neighbouring columns from one entry of a codebook (tensor/codebooks.h), and their
// group scales are odd. A code's top bit is its sign.
struct Codebook {
  int entries = 0;
  int cols = 0;
};

SLUICE_PORTABLE constexpr Codebook codebook_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::iq2_xxs: return {256, 8};
    case WeightFormat::iq2_xs: return {512, 8};
    case WeightFormat::iq2_s: return {1024, 8};
    case WeightFormat::iq3_xxs: return {256, 4};
    case WeightFormat::iq3_s: return {512, 4};
    default: return {};
  }
}

// The span divides the matrix's columns.
SLUICE_PORTABLE Coding coding_of(const MatrixView& matrix) {
  Coding coding = coding_of(matrix.format);
  if (is_integer(matrix.format)) coding.scale_dtype = matrix.scale_dtype;
  while (coding.span_cols > kChunkCols && (matrix.cols | matrix.group_cols) % coding.span_cols != 0) {
    coding.span_cols /= 2;
  }
  return coding;
}

// kChunkCols columns of a row. Every field is filled in every format.
struct Chunk {
  uint8_t codes[kChunkCols];
  float scale, offset;
  int8_t group_scales[2];  // of the first and the last 16 columns
  uint8_t group_offsets[2];
  int zero_point;

  // Without the row's scale.
  SLUICE_PORTABLE float value(const Coding& coding, int col) const {
    const int half = col / 16;
    return scale * group_scales[half] * (level(coding.levels, codes[col]) - zero_point) - offset * group_offsets[half];
  }
};

// Reads `count` chunks of a row from `first_chunk` on, in the model's order of columns. The matrix has no `source`.
void unpack_chunks(const MatrixView& matrix, int row, int first_chunk, int count, Chunk* chunks);

}  // namespace sluice
