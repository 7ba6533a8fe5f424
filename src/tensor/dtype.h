#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "base/portable.h"

namespace sluice {

// fp8 is E4M3 without infinities (OCP 8-bit Floating Point Specification). int8 only names how the CPU rounds a
// product's input: nothing is stored in it.
enum class DType : uint8_t { f32, f16, bf16, fp8, int8 };

constexpr std::array<std::string_view, 5> kDTypeNames{"f32", "f16", "bf16", "fp8", "int8"};

constexpr std::string_view name_of(DType dtype) { return kDTypeNames[static_cast<size_t>(dtype)]; }

SLUICE_PORTABLE constexpr int size_of(DType dtype) { return dtype == DType::f32 ? 4 : dtype >= DType::fp8 ? 1 : 2; }

// Reads a T at any alignment: offsets in a checkpoint have none.
template <typename T>
SLUICE_PORTABLE T load_unaligned(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

SLUICE_PORTABLE float float_from_bits(uint32_t bits) { return load_unaligned<float>(&bits); }
SLUICE_PORTABLE uint32_t bits_of(float value) { return load_unaligned<uint32_t>(&value); }

SLUICE_PORTABLE float from_bf16(uint16_t bits) { return float_from_bits(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
SLUICE_PORTABLE uint16_t to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

// The finite value of a sign, kExponentBits and kMantissaBits, packed in that order, with IEEE 754's bias.
template <int kExponentBits, int kMantissaBits>
SLUICE_PORTABLE float from_minifloat(uint32_t bits) {
  constexpr uint32_t kBias = (1U << (kExponentBits - 1)) - 1;
  const uint32_t exponent = (bits >> kMantissaBits) & ((1U << kExponentBits) - 1);
  const uint32_t significand = (bits & ((1U << kMantissaBits) - 1)) | (exponent == 0 ? 0 : 1U << kMantissaBits);
  const uint32_t sign = (bits >> (kExponentBits + kMantissaBits)) << 31;
  const uint32_t unit = ((exponent == 0 ? 1 : exponent) + 127 - kBias - kMantissaBits) << 23;
  return static_cast<float>(significand) * float_from_bits(sign | unit);
}

SLUICE_PORTABLE float from_f16(uint16_t bits) {
  const uint32_t wide = bits;
  if ((wide & 0x7C00U) == 0x7C00U) return float_from_bits((wide & 0x8000U) << 16 | 0x7F800000U | (wide & 0x3FFU) << 13);
  return from_minifloat<5, 10>(wide);
}

SLUICE_PORTABLE float from_e4m3(uint8_t bits) {
  return (bits & 0x7F) == 0x7F ? float_from_bits(0x7FC00000U) : from_minifloat<4, 3>(bits);
}

SLUICE_PORTABLE float from_e2m1(uint8_t nibble) { return from_minifloat<2, 1>(nibble); }

// The value whose encoding is the low size_of(dtype) bytes of `bits`.
SLUICE_PORTABLE float decode(DType dtype, uint32_t bits) {
  switch (dtype) {
    case DType::f32: return float_from_bits(bits);
    case DType::f16: return from_f16(static_cast<uint16_t>(bits));
    case DType::bf16: return from_bf16(static_cast<uint16_t>(bits));
    default: return from_e4m3(static_cast<uint8_t>(bits));
  }
}

SLUICE_PORTABLE uint32_t load_bits(DType dtype, const std::byte* array, int64_t index) {
  if (size_of(dtype) == 4) return load_unaligned<uint32_t>(array + 4 * index);
  if (size_of(dtype) == 2) return load_unaligned<uint16_t>(array + 2 * index);
  return static_cast<uint32_t>(array[index]);
}

SLUICE_PORTABLE float load_float(DType dtype, const std::byte* array, int64_t index) {
  return decode(dtype, load_bits(dtype, array, index));
}

}  // namespace sluice
