#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tensor/dtype.h"

namespace sluice {

// How a weight matrix is stored. Every checkpoint layout is normalised to one of these.
enum class WeightFormat : uint8_t {
  f32,
  f16,
  bf16,
  fp8,        // E4M3, with a scale for each row or none
  fp8_block,  // E4M3, with a scale for each kFp8Block x kFp8Block block
  nvfp4,      // E2M1, low nibble first, with an E4M3 scale for each kNvfp4Group columns of a row

  // The rest are coded: tensor/coding.h describes them all in one way, and tensor/unpack.h reads them.
  // Unsigned codes, low nibble first, with a scale for each `group_cols` columns of a row. The code of zero is the
  // middle one (int), or is stored beside each scale (uint). AWQ, GPTQ and compressed-tensors become these.
  int4,
  uint4,
  int8,
  uint8,
  // GGUF's blocks, which hold their own scales.
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q8_0,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq2_xxs,
  iq2_xs,
  iq2_s,
  iq3_xxs,
  iq3_s,
  iq4_nl,
  iq4_xs,
  mxfp4,
};

constexpr int kFp8Block = 128;
constexpr int kNvfp4Group = 16;

constexpr std::array<std::string_view, 28> kWeightFormatNames{
    "f32",     "f16",    "bf16",  "fp8",     "fp8_block", "nvfp4",  "int4",   "uint4", "int8", "uint8",
    "q4_0",    "q4_1",   "q5_0",  "q5_1",    "q8_0",      "q2_k",   "q3_k",   "q4_k",  "q5_k", "q6_k",
    "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s",     "iq4_nl", "iq4_xs", "mxfp4"};

constexpr std::string_view name_of(WeightFormat format) { return kWeightFormatNames[static_cast<size_t>(format)]; }

SLUICE_PORTABLE constexpr bool is_coded(WeightFormat format) { return format >= WeightFormat::int4; }
SLUICE_PORTABLE constexpr bool is_integer(WeightFormat format) {
  return is_coded(format) && format < WeightFormat::q4_0;
}

SLUICE_PORTABLE constexpr bool has_zero_points(WeightFormat format) {
  return format == WeightFormat::uint4 || format == WeightFormat::uint8;
}

// Of the formats that are not GGUF's blocks.
SLUICE_PORTABLE constexpr int code_bits(WeightFormat format) {
  switch (format) {
    case WeightFormat::f32: return 32;
    case WeightFormat::f16:
    case WeightFormat::bf16: return 16;
    case WeightFormat::nvfp4:
    case WeightFormat::int4:
    case WeightFormat::uint4: return 4;
    default: return 8;
  }
}

// A row of `codes` is a whole number of these.
struct StoredBlock {
  int cols, bytes;
};

SLUICE_PORTABLE constexpr StoredBlock stored_block(WeightFormat format) {
  switch (format) {
    case WeightFormat::q4_0:
    case WeightFormat::iq4_nl: return {32, 18};
    case WeightFormat::q4_1: return {32, 20};
    case WeightFormat::q5_0: return {32, 22};
    case WeightFormat::q5_1: return {32, 24};
    case WeightFormat::q8_0: return {32, 34};
    case WeightFormat::q2_k: return {256, 84};
    case WeightFormat::q3_k:
    case WeightFormat::iq3_s: return {256, 110};
    case WeightFormat::q4_k: return {256, 144};
    case WeightFormat::q5_k: return {256, 176};
    case WeightFormat::q6_k: return {256, 210};
    case WeightFormat::iq2_xxs: return {256, 66};
    case WeightFormat::iq2_xs: return {256, 74};
    case WeightFormat::iq2_s: return {256, 82};
    case WeightFormat::iq3_xxs: return {256, 98};
    case WeightFormat::iq4_xs: return {256, 136};
    case WeightFormat::mxfp4: return {32, 17};
    default: return code_bits(format) == 4 ? StoredBlock{2, 1} : StoredBlock{1, code_bits(format) / 8};
  }
}

// Rows or columns that are stored in another order than the model's. From `first` on, the model's order is
// [any][outer][inner][run] and the stored one is [any][inner][outer][run].
struct Shuffle {
  int first = 0, outer = 1, inner = 1, run = 1;

  SLUICE_PORTABLE bool is_identity() const { return outer == 1 || inner == 1; }

  SLUICE_PORTABLE int stored(int index) const {
    if (is_identity() || index < first) return index;
    const int within = (index - first) / run % (outer * inner);
    return index + (within % inner * outer + within / inner - within) * run;
  }
};

class RowSource;

// A row-major [rows, cols] matrix as a checkpoint stores it. Unless the format is coded,
//
//   weight(r, c) = code_value(r, c) * group_scale(r, c) * row_scale(r)
//
// Without `codes` or a `source` it is synthetic: each code is computed from `seed` and its index, alike on every
// device. With a `source` nothing can be read through the view itself; read_rows (tensor/rows.h) gives one that can.
struct MatrixView {
  WeightFormat format = WeightFormat::bf16;
  DType scale_dtype = DType::f32;  // of `scales`
  int rows = 0;
  int cols = 0;
  const std::byte* codes = nullptr;
  const std::byte* scales = nullptr;
  float scale = 1;  // multiplies the whole matrix
  uint64_t seed = 0;
  const RowSource* source = nullptr;
  int first_row = 0;  // where a slice starts in its seed's or source's rows, or in its first block of FP8 scales
  int group_cols = 0;
  const std::byte* zero_points = nullptr;  // a byte for each scale
  Shuffle columns;                         // of a coded format, in runs of whole spans

  SLUICE_PORTABLE bool synthetic() const { return codes == nullptr && source == nullptr; }

  SLUICE_PORTABLE int64_t row_bytes() const {
    const StoredBlock block = stored_block(format);
    return int64_t{cols} / block.cols * block.bytes;
  }

  SLUICE_PORTABLE int64_t code_bytes() const { return rows * row_bytes(); }

  SLUICE_PORTABLE int64_t scale_count() const {
    switch (format) {
      case WeightFormat::fp8: return scales == nullptr ? 0 : rows;
      case WeightFormat::fp8_block:
        return int64_t{ceil_div(first_row % kFp8Block + rows, kFp8Block)} * ceil_div(cols, kFp8Block);
      case WeightFormat::nvfp4: return int64_t{rows} * cols / kNvfp4Group;
      default: return is_integer(format) ? int64_t{rows} * ceil_div(cols, group_cols) : 0;
    }
  }

  SLUICE_PORTABLE int64_t scale_bytes() const { return scale_count() * size_of(scale_dtype); }
  SLUICE_PORTABLE int64_t zero_point_bytes() const { return has_zero_points(format) ? scale_count() : 0; }
  SLUICE_PORTABLE int64_t bytes() const { return code_bytes() + scale_bytes() + zero_point_bytes(); }

  // The code_bits(format) stored bits of one weight.
  SLUICE_PORTABLE uint32_t code(int r, int c) const {
    const int64_t index = int64_t{first_row + r} * cols + c;
    if (synthetic()) return synthetic_code(static_cast<uint32_t>(random_bits(seed, index / 8) >> (index % 8 * 8)));
    const int64_t at = int64_t{r} * cols + c;
    if (format == WeightFormat::nvfp4) return (static_cast<uint32_t>(codes[at / 2]) >> (at % 2 * 4)) & 0xFU;
    return load_bits(code_dtype(), codes, at);
  }

  SLUICE_PORTABLE float code_value(int r, int c) const {
    const uint32_t bits = code(r, c);
    return format == WeightFormat::nvfp4 ? from_e2m1(static_cast<uint8_t>(bits)) : decode(code_dtype(), bits);
  }

  // The E4M3 byte that scales an NVFP4 weight's group.
  SLUICE_PORTABLE uint8_t nvfp4_scale(int r, int c) const {
    const int64_t index = (int64_t{first_row + r} * cols + c) / kNvfp4Group;
    return synthetic() ? synthetic_scale(index) : static_cast<uint8_t>(scales[index]);
  }

  SLUICE_PORTABLE float group_scale(int r, int c) const {
    if (format == WeightFormat::nvfp4) return from_e4m3(nvfp4_scale(r, c));
    if (format != WeightFormat::fp8_block) return 1;
    const int64_t index = int64_t{(first_row + r) / kFp8Block} * ceil_div(cols, kFp8Block) + c / kFp8Block;
    return synthetic() ? from_e4m3(synthetic_scale(index)) : load_float(scale_dtype, scales, index);
  }

  // Of every format.
  SLUICE_PORTABLE float row_scale(int r) const {
    // These count their scales in eighths and quarters, which f16 could not always hold.
    if (format >= WeightFormat::iq2_xxs && format <= WeightFormat::iq2_s) return scale / 8;
    if (format == WeightFormat::iq3_xxs) return scale / 4;
    return format == WeightFormat::fp8 && scales != nullptr ? scale * load_float(scale_dtype, scales, r) : scale;
  }

  // Of every format and source, but slow: dense_row (tensor/rows.h) reads many.
  float weight(int r, int c) const;

 private:
  SLUICE_PORTABLE DType code_dtype() const { return code_bits(format) == 8 ? DType::fp8 : static_cast<DType>(format); }

  // A random sign and a magnitude in [0.25, 4), or any E2M1 code.
  SLUICE_PORTABLE uint32_t synthetic_code(uint32_t random) const {
    const uint32_t sign = (random >> 7) & 1U;
    const uint32_t magnitude = random & 0x7FU;  // two bits of exponent, then five of mantissa
    switch (format) {
      case WeightFormat::f32: return sign << 31 | ((125U << 23) + (magnitude << 18));
      case WeightFormat::f16: return sign << 15 | ((13U << 10) + (magnitude << 5));
      case WeightFormat::bf16: return sign << 15 | ((125U << 7) + (magnitude << 2));
      case WeightFormat::nvfp4: return random & 0xFU;
      default: return sign << 7 | ((5U << 3) + (magnitude >> 2));
    }
  }

  // In [1, 2).
  SLUICE_PORTABLE uint8_t synthetic_scale(int64_t index) const {
    return static_cast<uint8_t>(0x38U | (random_bits(~seed, index) & 7U));
  }
};

// How a checkpoint asks for a matrix's input to be rounded. Only FP8 matrices ask.
enum class InputRounding : uint8_t {
  none,
  fp8_static,       // to E4M3, after dividing by `input_scale`
  fp8_token,        // to E4M3, scaled by each token's largest magnitude
  fp8_token_block,  // the same for each kFp8Block columns of a token
};

struct Matrix : MatrixView {
  std::string name;
  std::shared_ptr<const void> owner;  // keeps what the view points to
  bool file_backed = false;           // its arrays lie in a read-only mapping, whose pages may be dropped once read
  InputRounding input_rounding = InputRounding::none;
  float input_scale = 1;
  // If set, column c multiplies element (*input_order)[c] of the input: GPTQ's act-order, sorted into whole groups.
  std::shared_ptr<const std::vector<int32_t>> input_order;
};

// Random weights of zero mean and root mean square `rms`, which take no memory until a back end packs them. The integer
// formats get groups of `group_cols`.
Matrix synthetic_matrix(std::string name, WeightFormat format, int rows, int cols, float rms, int group_cols = 128);

}  // namespace sluice
