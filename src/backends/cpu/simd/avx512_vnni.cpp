#ifdef __x86_64__

#include "backends/cpu/simd/x86.h"

namespace sluice::cpu {
namespace {

SLUICE_BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx2,fma,f16c")

#include "backends/cpu/simd/avx512.inc"

SLUICE_INLINE Native add_quads(Native total, Native levels, Native x) { return _mm512_dpbusd_epi32(total, levels, x); }

// clang-format off
#include "backends/cpu/simd/quad_dot.inc"
#include "backends/cpu/simd/operands.inc"
#include "backends/cpu/simd/integers.inc"
// clang-format on

SLUICE_END_TARGET

}  // namespace

const FormatTable<Multiplier>& avx512_vnni_integers() { return kIntegers; }

}  // namespace sluice::cpu

#endif
