#include "backends/cpu/simd/prelude.h"

// The compiler's generic vectors alone, which become SSE2 on x86 and NEON on Arm.
namespace sluice::cpu {
namespace {

constexpr std::string_view kName = "portable";
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr int kTileRows = 3;

#include "backends/cpu/simd/vectors.inc"

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

SLUICE_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
SLUICE_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }

// The finite f16 in the low half of each word. Subnormals are converted as integers.
SLUICE_INLINE Floats decode_f16(Words bits) {
  const Words magnitude = bits & 0x7FFFU;
  const Floats subnormal = __builtin_convertvector(as<Ints>(magnitude), Floats) * 0x1p-24F;
  const Words value = as<Ints>(magnitude) < 0x400 ? as<Words>(subnormal) : (magnitude << 13) + (112U << 23);
  return as<Floats>(value | (bits << 16 & kSignBit));
}

SLUICE_INLINE Floats load_f16(const std::byte* from) {
  return decode_f16(__builtin_convertvector(load<Halves>(from), Words));
}

SLUICE_INLINE void store_f16(uint16_t* to, Floats x) {
  const Words magnitude = as<Words>(x) & ~kSignBit;
  // Adding a half leaves a subnormal's rounded digits at the end of the mantissa.
  const Words subnormal = as<Words>(as<Floats>(magnitude) + 0.5F) - bits_of(0.5F);
  const Words normal = (magnitude - (112U << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13;
  const Words value = as<Floats>(magnitude) < 0x1p-14F ? subnormal : normal;
  store(to, __builtin_convertvector(value | (as<Words>(x) & kSignBit) >> 16, Halves));
}

SLUICE_INLINE Floats load_e4m3(const std::byte* from) {
  const Words bits = __builtin_convertvector(load<Bytes>(from), Words);
  return decode_f16((bits & 0x80U) << 8 | (bits & 0x7FU) << 7);
}

SLUICE_INLINE Floats decode_e2m1(Words nibbles) {
  return decode_f16((nibbles & 8U) << 12 | (nibbles & 7U) << 9) * 0x1p14F;
}

#include "backends/cpu/simd/kernels.inc"

}  // namespace

const Kernels& portable_kernels() { return kKernels; }

}  // namespace sluice::cpu
