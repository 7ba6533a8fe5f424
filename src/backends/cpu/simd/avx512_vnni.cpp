#ifdef __x86_64__

#include "backends/cpu/simd/x86.h"

namespace sluice::cpu {
namespace {

SLUICE_BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx2,fma,f16c")

#include "backends/cpu/simd/avx512.inc"

constexpr bool kPairsInt16 = false;
constexpr bool kSignedLevels = false;

struct Dot {
  Ints total;

  SLUICE_INLINE void add(Words levels, const int8_t* x, int quad, int /*run*/) {
    total = as<Ints>(_mm512_dpbusd_epi32(as<Native>(total), as<Native>(levels), as<Native>(splat_quad(x, quad))));
  }
};

// clang-format off
#include "backends/cpu/simd/operands.inc"
#include "backends/cpu/simd/integers.inc"
// clang-format on

SLUICE_END_TARGET

}  // namespace

const FormatTable<Multiplier>& avx512_vnni_integers() { return kIntegers; }

}  // namespace sluice::cpu

#endif
