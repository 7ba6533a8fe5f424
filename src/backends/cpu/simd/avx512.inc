// What kernels.inc asks of an instruction set, on 512 bits.

constexpr int kLanes = 16;
constexpr int kRegisters = 32;

#include "backends/cpu/simd/vectors.inc"

using Native = __m512i;

SLUICE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
SLUICE_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
SLUICE_INLINE Floats load_f16(const std::byte* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
SLUICE_INLINE void store_f16(uint16_t* to, Floats x) {
  store(to, _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
}

SLUICE_INLINE Ints load_int8(const std::byte* from) { return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
SLUICE_INLINE void store_int8(int8_t* to, Ints x) { store(to, _mm512_cvtepi32_epi8(as<Native>(x))); }

SLUICE_INLINE Floats load_e4m3(const std::byte* column, int64_t /*row*/) {
  const __m256i widened = _mm256_cvtepi8_epi16(load<__m128i>(column));
  return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(widened, 7)));
}

SLUICE_INLINE Words look_up(const uint8_t* table, Words codes) {
  return as<Words>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), as<Native>(codes)));
}

SLUICE_INLINE Native multiply_pairs(Native levels, Native x) { return _mm512_maddubs_epi16(levels, x); }
SLUICE_INLINE Native add_int16(Native a, Native b) { return _mm512_add_epi16(a, b); }
SLUICE_INLINE Ints add_pairs(Native pairs, Native scales) { return as<Ints>(_mm512_madd_epi16(pairs, scales)); }
