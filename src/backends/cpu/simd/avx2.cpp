#ifdef __x86_64__

#include "backends/cpu/simd/x86.h"

namespace sluice::cpu {
namespace {

SLUICE_BEGIN_TARGET("avx2,fma,f16c")

constexpr int kTileRows = 6;

// clang-format off
#include "backends/cpu/simd/avx2.inc"
#include "backends/cpu/simd/pair_dot.inc"
#include "backends/cpu/simd/kernels.inc"
#include "backends/cpu/simd/shifted_fp8.inc"
// clang-format on

SLUICE_END_TARGET

}  // namespace

Kernels avx2_kernels() {
  Kernels kernels = kKernels;
  if (__builtin_cpu_is("amd")) kernels.floats.multiply = multiply_shifting_fp8;
  return kernels;
}

}  // namespace sluice::cpu

#endif
