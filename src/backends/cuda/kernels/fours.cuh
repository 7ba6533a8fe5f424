#pragma once

#include "backends/cuda/kernels/primitives.cuh"

// Four neighbouring columns at a time.
namespace sluice::cuda {

__device__ __forceinline__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

template <typename Function>
__device__ __forceinline__ float4 each_of(float4 x, Function function) {
  return {function(x.x), function(x.y), function(x.z), function(x.w)};
}

// Of weights.
__device__ __forceinline__ float4 load_four(const float* address) {
  return __ldg(reinterpret_cast<const float4*>(address));
}

__device__ __forceinline__ void store_four(std::byte* array, int64_t index, bool wide, float4 x) {
  if (!wide) return store_four(reinterpret_cast<Bf16*>(array) + index, x);
  *reinterpret_cast<float4*>(array + 4 * index) = x;
}

}  // namespace sluice::cuda
