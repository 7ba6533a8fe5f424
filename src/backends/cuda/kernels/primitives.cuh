#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "backends/cuda/kernels/gemm.h"

// Small pieces that all kernels use. Names of instructions are those of the PTX ISA.
namespace sluice::cuda {

constexpr unsigned kAllLanes = 0xFFFFFFFFU;
constexpr float kLog2E = 1.44269504F;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// threadIdx.x, for code in a loop whose invariants must not be hoisted: they would hold registers all through it.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index % 1024;
}

// Tells the compiler that a value is the same in all lanes, so that it may keep it in a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / 32); }

// Makes the compiler compute values here, and not where they are next used.
template <typename... Values>
__device__ __forceinline__ void pin(Values&... values) {
  const auto one = [](auto& value) {
    if constexpr (sizeof value == 8) {
      asm volatile("" : "+l"(value));
    } else {
      asm volatile("" : "+r"(value));
    }
  };
  (one(values), ...);
}

// Keeps a value in a register, where the compiler would compute it again and again.
__device__ __forceinline__ int in_register(int value) { return __shfl_sync(kAllLanes, value, lane_index()); }

// True in one lane of a whole warp.
__device__ __forceinline__ bool is_elected() {
#if __CUDA_ARCH__ >= 900
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
#else
  return lane_index() == 0;
#endif
}

__device__ __forceinline__ void record_time(uint64_t* stamp) {
  if ((threadIdx.x | threadIdx.y | blockIdx.x | blockIdx.y | blockIdx.z) == 0) {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    *stamp = nanoseconds;
  }
}

// The next launch starts once some thread of every block has called this. See launches.h for who may call it early.
__device__ __forceinline__ void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the previous launch has ended, then lets the next one start. Some block of every launch must.
__device__ __forceinline__ void await_predecessor(uint64_t* stamp) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  admit_successor();
  record_time(stamp);
}

// ---- Numbers ----

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Four E4M3 bytes, saturating.
__device__ __forceinline__ uint32_t pack_fp8(float4 x) {
  return __nv_cvt_float2_to_fp8x2({x.x, x.y}, __NV_SATFINITE, __NV_E4M3) |
         uint32_t{__nv_cvt_float2_to_fp8x2({x.z, x.w}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

__device__ __forceinline__ Bf16 narrow(float value) { return static_cast<Bf16>(pack_bf16(value, 0)); }

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

__device__ __forceinline__ float4 unpack_bf16(uint2 pairs) {
  const float2 low = unpack_bf16(pairs.x), high = unpack_bf16(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

// Activations are read past L1, which an overlapping launch may have filled with their earlier contents.
__device__ __forceinline__ float load(const Bf16* address) { return from_bf16(__ldcg(address)); }

__device__ __forceinline__ uint32_t load_pair(const Bf16* address) {
  return __ldcg(reinterpret_cast<const uint32_t*>(address));
}

__device__ __forceinline__ float4 load_four(const Bf16* address) {
  return unpack_bf16(__ldcg(reinterpret_cast<const uint2*>(address)));
}

template <typename T>
__device__ __forceinline__ T load_struct(const T* address) {
  int words[sizeof(T) / 4];
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = __ldcg(reinterpret_cast<const int*>(address) + i);
  return load_unaligned<T>(words);
}

__device__ __forceinline__ void store_pair(Bf16* address, float low, float high) {
  *reinterpret_cast<uint32_t*>(address) = pack_bf16(low, high);
}

__device__ __forceinline__ void store_four(Bf16* address, float4 values) {
  *reinterpret_cast<uint2*>(address) = {pack_bf16(values.x, values.y), pack_bf16(values.z, values.w)};
}

// With a branch in its place, the compiler would move the work for each store behind that, one after the other.
__device__ __forceinline__ void store_if(bool wanted, uint4* address, uint4 words) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(int{wanted}));
}

// An element of an array that the precision policy makes f32 (`wide`) or bf16.
__device__ __forceinline__ float load(const std::byte* array, int64_t index, bool wide) {
  return wide ? __ldcg(reinterpret_cast<const float*>(array) + index)
              : load(reinterpret_cast<const Bf16*>(array) + index);
}

__device__ __forceinline__ float4 load_four(const std::byte* array, int64_t index, bool wide) {
  return wide ? __ldcg(reinterpret_cast<const float4*>(array + 4 * index))
              : load_four(reinterpret_cast<const Bf16*>(array) + index);
}

__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

__device__ __forceinline__ float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

// sum += factor * values
__device__ __forceinline__ void accumulate(float4& sum, float factor, float4 values) {
  sum = {fmaf(factor, values.x, sum.x), fmaf(factor, values.y, sum.y), fmaf(factor, values.z, sum.z),
         fmaf(factor, values.w, sum.w)};
}

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float fast_rsqrt(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }
__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

// Its relative error is at most 2^-11.
__device__ __forceinline__ float rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// For results in bf16, where special functions are the limit: it takes one, not two, and is off by at most |x| / 4096.
__device__ __forceinline__ float rough_silu(float x) { return fmaf(0.5F * x, rough_tanh(0.5F * x), 0.5F * x); }

// Keys that compare as the floats do.
__device__ __forceinline__ uint32_t ordered_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // -0 becomes 0
  return bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000U);
}

__device__ __forceinline__ float from_ordered_key(uint32_t key) {
  return __uint_as_float(key ^ (static_cast<int32_t>(~key) >> 31 | 0x80000000U));
}

// ---- Reductions over the lanes whose indices differ only in the bits from kLow up to, not including, kHigh ----

template <int kLow = 1, int kHigh = 32, typename T>
__device__ __forceinline__ T lanes_sum(T value) {
#pragma unroll
  for (int bit = kLow; bit < kHigh; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

// kCount sums over kLanes for hardly more than the price of one: lane i gets sum i % kCount.
template <int kLanes, int kCount>
__device__ __forceinline__ float lanes_sums(float (&values)[kCount]) {
#pragma unroll
  for (int bit = kCount / 2; bit > 0; bit /= 2) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int i = 0; i < bit; ++i) {
      values[i] =
          (upper ? values[i + bit] : values[i]) + __shfl_xor_sync(kAllLanes, upper ? values[i] : values[i + bit], bit);
    }
  }
  return lanes_sum<kCount, kLanes>(values[0]);
}

template <int kLow = 1, int kHigh = 32, typename T>
__device__ __forceinline__ T lanes_max(T value) {
#pragma unroll
  for (int bit = kLow; bit < kHigh; bit *= 2) value = max(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

// ---- Staging for a norm ----

// Rounded to a multiple of 2^-32, addends sum exactly up to 2^21, and to 53 bits beyond: their order does not show.
__device__ __forceinline__ void add_squares(const Staging& norm, int row, float squares) {
  atomicAdd(norm.squares + int64_t{row} * norm.squares_stride,
            static_cast<double>(rintf(squares * 0x1p32F) * 0x1p-32F));
}

}  // namespace sluice::cuda
