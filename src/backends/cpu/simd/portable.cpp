#include "backends/cpu/simd/prelude.h"

// The compiler's generic vectors alone, which become SSE2 on x86 and NEON on Arm.
namespace sluice::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr int kTileRows = 3;

#include "backends/cpu/simd/vectors.inc"

using Bytes = int8_t __attribute__((vector_size(kLanes)));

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

SLUICE_INLINE Ints load_int8(const std::byte* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
SLUICE_INLINE void store_int8(int8_t* to, Ints x) { store(to, __builtin_convertvector(x, Bytes)); }

SLUICE_INLINE Floats load_e4m3(const std::byte* column, int64_t row) {
  const auto bits = as<Words>(load_int8(column + row));
  return decode_f16((bits & 0x80U) << 8 | (bits & 0x7FU) << 7);
}

[[gnu::noinline]] Words look_up(const uint8_t* table, Words codes) {
  auto bytes = as<std::array<uint8_t, sizeof codes>>(codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return as<Words>(bytes);
}

constexpr bool kPairsInt16 = false;
constexpr bool kSignedLevels = false;

struct Dot {
  Ints total;

  // A product of two bytes fits in 16 bits.
  SLUICE_INLINE void add(Words levels, const int8_t* x, int quad, int /*run*/) {
    using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
    const auto activations = as<Words>(splat_quad(x, quad));
    for (const int shift : {0, 8}) {
      const auto products =
          as<Words>(as<Shorts>(levels >> shift & 0x00FF00FFU) * (as<Shorts>(activations << (8 - shift)) >> 8));
      total += (as<Ints>(products << 16) >> 16) + (as<Ints>(products) >> 16);
    }
  }
};

#include "backends/cpu/simd/kernels.inc"

}  // namespace

const Kernels& portable_kernels() { return kKernels; }

}  // namespace sluice::cpu
