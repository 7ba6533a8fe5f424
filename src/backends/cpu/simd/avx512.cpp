#ifdef __x86_64__

// GCC 12 warns of the undefined vectors inside its own intrinsics (bug 105593).
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>

#include "backends/cpu/simd/prelude.h"

namespace sluice::cpu {
namespace {

SLUICE_BEGIN_TARGET("avx512f,avx2,fma,f16c")

constexpr std::string_view kName = "avx512";
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kTileRows = 8;

#include "backends/cpu/simd/vectors.inc"

SLUICE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
SLUICE_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
SLUICE_INLINE Floats load_f16(const std::byte* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
SLUICE_INLINE void store_f16(uint16_t* to, Floats x) {
  store(to, _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
}

SLUICE_INLINE Floats load_e4m3(const std::byte* from) {
  const __m256i widened = _mm256_cvtepi8_epi16(load<__m128i>(from));
  return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(widened, 7)));
}

SLUICE_INLINE Floats decode_e2m1(Words nibbles) {
  return _mm512_permutexvar_ps(as<__m512i>(nibbles),
                               Floats{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6});
}

#include "backends/cpu/simd/kernels.inc"

SLUICE_END_TARGET

}  // namespace

const Kernels& avx512_kernels() { return kKernels; }

}  // namespace sluice::cpu

#endif
