// Every kernel, for the instruction set whose file includes this one. That file defines, on top of vectors.inc:
//
//   kRegisters, kTileRows  vector registers, and the most rows of activations that share one pass over a panel
//   fma(a, b, c)           a * b + c
//   accumulate(sum, a, b)  sum += a * b
//   load_f16, store_f16    kLanes halves
//   load_e4m3              kLanes bytes, divided by kE4m3Shortfall
//   decode_e2m1            the low nibble of each word

// clang-format off
#include "backends/cpu/simd/rows.inc"
#include "backends/cpu/simd/gemm.inc"
#include "backends/cpu/simd/mixers.inc"
// clang-format on

constexpr Kernels kKernels{.name = kName,
                           .tile_rows = kTileRows,
                           .stage = stage,
                           .multiply = multiply,
                           .tile_panels = tile_panels,
                           .expand = expand,
                           .normalise = normalise,
                           .gate_with_silu = gate_with<silu>,
                           .gate_with_sigmoid = gate_with<sigmoid>,
                           .scale = scale,
                           .add_scaled = add_scaled,
                           .rotate = rotate,
                           .to_f16 = to_f16,
                           .weigh_page = weigh_page,
                           .convolve = convolve,
                           .recur = recur,
                           .largest = largest,
                           .exponentiate = exponentiate};
