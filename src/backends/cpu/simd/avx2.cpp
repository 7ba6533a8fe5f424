#ifdef __x86_64__

#include <immintrin.h>

#include "backends/cpu/simd/prelude.h"

namespace sluice::cpu {
namespace {

SLUICE_BEGIN_TARGET("avx2,fma,f16c")

constexpr std::string_view kName = "avx2";
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kTileRows = 6;

#include "backends/cpu/simd/vectors.inc"

SLUICE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Left to choose among the three forms of this instruction, GCC moves the sums between registers and spills them.
SLUICE_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  Floats in_place = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(in_place) : "x"(a), "x"(b));
  sum = in_place;
}

SLUICE_INLINE Floats load_f16(const std::byte* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
SLUICE_INLINE void store_f16(uint16_t* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

SLUICE_INLINE Floats load_e4m3(const std::byte* from) {
  const __m128i widened = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
  return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), _mm_slli_epi16(widened, 7)));
}

SLUICE_INLINE Floats decode_e2m1(Words nibbles) {
  const Floats magnitude = _mm256_permutevar8x32_ps(Floats{0, 0.5F, 1, 1.5F, 2, 3, 4, 6}, as<__m256i>(nibbles));
  return as<Floats>(as<Words>(magnitude) | (nibbles << 28 & kSignBit));
}

#include "backends/cpu/simd/kernels.inc"

SLUICE_END_TARGET

}  // namespace

const Kernels& avx2_kernels() { return kKernels; }

}  // namespace sluice::cpu

#endif
