#pragma once

#include "backends/cpu/kernels.h"

// What each file of this folder provides, on the architecture that it is for.
namespace sluice::cpu {

const Kernels& portable_kernels();
const Kernels& neon_kernels();
Kernels avx2_kernels();
const Kernels& avx512_kernels();

const FormatTable<Multiplier>& avx_vnni_integers();
const FormatTable<Multiplier>& avx512_vnni_integers();

const Bf16Kernels& avx512_bf16_kernels();
const Bf16Kernels& amx_kernels();

}  // namespace sluice::cpu
