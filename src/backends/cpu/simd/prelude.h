#pragma once

// Everything that kernels.inc uses is included here, before a file switches to its instruction set. Inline functions
// that other files share are thus never compiled with instructions that the processor may lack.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "backends/cpu/coded_panels.h"
#include "backends/cpu/simd/tables.h"
#include "runtime/step.h"

#define SLUICE_PRAGMA(text) _Pragma(#text)
#define SLUICE_UNROLL SLUICE_PRAGMA(GCC unroll 16)
#define SLUICE_INLINE __attribute__((always_inline)) inline
#define SLUICE_LAMBDA __attribute__((always_inline))

#ifdef __clang__
#define SLUICE_BEGIN_TARGET(features) \
  SLUICE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SLUICE_END_TARGET SLUICE_PRAGMA(clang attribute pop)
#else
#define SLUICE_BEGIN_TARGET(features) SLUICE_PRAGMA(GCC push_options) SLUICE_PRAGMA(GCC target(features))
#define SLUICE_END_TARGET SLUICE_PRAGMA(GCC pop_options)
#endif
