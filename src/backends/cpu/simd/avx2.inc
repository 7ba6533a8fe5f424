// What kernels.inc asks of an instruction set, on 256 bits.

constexpr int kLanes = 8;
constexpr int kRegisters = 16;

#include "backends/cpu/simd/vectors.inc"

using Native = __m256i;

SLUICE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Left to choose among the three forms of this instruction, GCC moves the sums between registers and spills them.
SLUICE_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  Floats in_place = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(in_place) : "x"(a), "x"(b));
  sum = in_place;
}

SLUICE_INLINE Floats load_f16(const std::byte* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
SLUICE_INLINE void store_f16(uint16_t* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
SLUICE_INLINE Ints load_int8(const std::byte* from) { return as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }

SLUICE_INLINE void store_int8(int8_t* to, Ints x) {
  const Native halves = _mm256_shuffle_epi8(as<Native>(x), _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

// The two halves of a column share all but their conversions.
SLUICE_INLINE Floats load_e4m3(const std::byte* column, int64_t row) {
  const Native widened = _mm256_cvtepi8_epi16(load<__m128i>(column));
  const Native halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(widened, 7));
  return _mm256_cvtph_ps(row == 0 ? _mm256_castsi256_si128(halves) : _mm256_extracti128_si256(halves, 1));
}

SLUICE_INLINE Words look_up(const uint8_t* table, Words codes) {
  return as<Words>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), as<Native>(codes)));
}

// For pair_dot.inc.
SLUICE_INLINE Native multiply_pairs(Native levels, Native x) { return _mm256_maddubs_epi16(levels, x); }
SLUICE_INLINE Native add_int16(Native a, Native b) { return _mm256_add_epi16(a, b); }
SLUICE_INLINE Ints add_pairs(Native pairs, Native scales) { return as<Ints>(_mm256_madd_epi16(pairs, scales)); }
