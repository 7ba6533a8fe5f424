// Every kernel, for the instruction set whose file includes this one. That file defines, on top of vectors.inc:
//
//   kRegisters, kTileRows  vector registers, and the most rows of activations that share one pass over a panel
//   fma(a, b, c)           a * b + c
//   accumulate(sum, a, b)  sum += a * b
//   load_f16, store_f16    kLanes halves
//   load_int8, store_int8  kLanes bytes
//   load_e4m3(column, row) kLanes of a panel's bytes, divided by kE4m3Shortfall
//   look_up(table, codes)  for each byte, one of the table's 16
//
// and what integers.inc needs.

// clang-format off
#include "backends/cpu/simd/operands.inc"
#include "backends/cpu/simd/rows.inc"
#include "backends/cpu/simd/expand.inc"
#include "backends/cpu/simd/integers.inc"
#include "backends/cpu/simd/gemm.inc"
#include "backends/cpu/simd/mixers.inc"
#include "backends/cpu/simd/recurrence.inc"
// clang-format on

constexpr Kernels kKernels{.floats = kFloats,
                           .expand = expand<WeightFormat::f32>,
                           .expanding_rows = kLanes == 16 ? 2 * kTileRows + 1 : 7,
                           .integers = &kIntegers,
                           .standardise = standardise,
                           .activate = activate,
                           .gate_with_sigmoid = gate_with_sigmoid,
                           .soft_cap = soft_cap,
                           .scale = scale,
                           .add_scaled = add_scaled,
                           .rotate = rotate,
                           .to_f16 = to_f16,
                           .weigh_page = weigh_page,
                           .convolve = convolve,
                           .recur = recur,
                           .largest = largest,
                           .exponentiate = exponentiate};
