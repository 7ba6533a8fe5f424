#pragma once

#include <cstdint>

// Marks a function that the host and CUDA kernels share, so that its logic is written once.
#ifdef __CUDACC__
#define SLUICE_PORTABLE __host__ __device__ __forceinline__
#else
#define SLUICE_PORTABLE inline
#endif

namespace sluice {

using Token = int32_t;

template <typename T, typename U>
SLUICE_PORTABLE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T, typename U>
SLUICE_PORTABLE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The `counter`th output of SplitMix64 (Steele, Lea and Flood, 2014) started at `key`.
SLUICE_PORTABLE constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t z = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31);
}

}  // namespace sluice
