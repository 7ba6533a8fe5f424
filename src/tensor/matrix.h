#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>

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
};

constexpr int kFp8Block = 128;
constexpr int kNvfp4Group = 16;

constexpr std::array<std::string_view, 6> kWeightFormatNames{"f32", "f16", "bf16", "fp8", "fp8_block", "nvfp4"};

constexpr std::string_view name_of(WeightFormat format) { return kWeightFormatNames[static_cast<size_t>(format)]; }

SLUICE_PORTABLE constexpr int code_bits(WeightFormat format) {
  switch (format) {
    case WeightFormat::f32: return 32;
    case WeightFormat::f16:
    case WeightFormat::bf16: return 16;
    case WeightFormat::nvfp4: return 4;
    default: return 8;
  }
}

// A row-major [rows, cols] matrix as a checkpoint stores it:
//
//   weight(r, c) = code_value(r, c) * group_scale(r, c) * row_scale(r)
//
// Without `codes` it is synthetic: each code is computed from `seed` and its index, alike on every device.
struct MatrixView {
  WeightFormat format = WeightFormat::bf16;
  DType scale_dtype = DType::f32;  // of `scales`
  int rows = 0;
  int cols = 0;
  const std::byte* codes = nullptr;
  const std::byte* scales = nullptr;
  float scale = 1;  // multiplies the whole matrix
  uint64_t seed = 0;

  SLUICE_PORTABLE bool synthetic() const { return codes == nullptr; }
  SLUICE_PORTABLE int64_t code_bytes() const { return int64_t{rows} * cols * code_bits(format) / 8; }

  SLUICE_PORTABLE int64_t scale_count() const {
    switch (format) {
      case WeightFormat::fp8: return scales == nullptr ? 0 : rows;
      case WeightFormat::fp8_block: return int64_t{ceil_div(rows, kFp8Block)} * ceil_div(cols, kFp8Block);
      case WeightFormat::nvfp4: return int64_t{rows} * cols / kNvfp4Group;
      default: return 0;
    }
  }

  SLUICE_PORTABLE int64_t scale_bytes() const { return scale_count() * size_of(scale_dtype); }
  SLUICE_PORTABLE int64_t bytes() const { return code_bytes() + scale_bytes(); }

  // The code_bits(format) stored bits of one weight.
  SLUICE_PORTABLE uint32_t code(int r, int c) const {
    const int64_t index = int64_t{r} * cols + c;
    if (synthetic()) return synthetic_code(static_cast<uint32_t>(random_bits(seed, index / 8) >> (index % 8 * 8)));
    if (format == WeightFormat::nvfp4) return (static_cast<uint32_t>(codes[index / 2]) >> (index % 2 * 4)) & 0xFU;
    return load_bits(code_dtype(), codes, index);
  }

  SLUICE_PORTABLE float code_value(int r, int c) const {
    const uint32_t bits = code(r, c);
    return format == WeightFormat::nvfp4 ? from_e2m1(static_cast<uint8_t>(bits)) : decode(code_dtype(), bits);
  }

  // The E4M3 byte that scales an NVFP4 weight's group.
  SLUICE_PORTABLE uint8_t nvfp4_scale(int r, int c) const {
    const int64_t index = (int64_t{r} * cols + c) / kNvfp4Group;
    return synthetic() ? synthetic_scale(index) : static_cast<uint8_t>(scales[index]);
  }

  SLUICE_PORTABLE float group_scale(int r, int c) const {
    if (format == WeightFormat::nvfp4) return from_e4m3(nvfp4_scale(r, c));
    if (format != WeightFormat::fp8_block) return 1;
    const int64_t index = int64_t{r / kFp8Block} * ceil_div(cols, kFp8Block) + c / kFp8Block;
    return synthetic() ? from_e4m3(synthetic_scale(index)) : load_float(scale_dtype, scales, index);
  }

  SLUICE_PORTABLE float row_scale(int r) const {
    return format == WeightFormat::fp8 && scales != nullptr ? scale * load_float(scale_dtype, scales, r) : scale;
  }

  SLUICE_PORTABLE float weight(int r, int c) const { return code_value(r, c) * group_scale(r, c) * row_scale(r); }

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

struct Matrix : MatrixView {
  std::string name;
  std::shared_ptr<const void> owner;  // keeps `codes` and `scales` mapped
  bool file_backed = false;           // both lie in a read-only mapping, whose pages may be dropped once read
};

// Random weights of zero mean and root mean square `rms`, which take no memory until a back end packs them.
Matrix synthetic_matrix(std::string name, WeightFormat format, int rows, int cols, float rms);

}  // namespace sluice
