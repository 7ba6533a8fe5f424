#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/step_view.cuh"
#include "backends/cuda/kernels/tensor_core.cuh"

// What the decode and prefill kernels of attention share.
namespace sluice::cuda {

enum CachePart { kKeys, kValues };

// Where things lie in a layer's activations and cache.
template <int kDim>
struct AttentionAddresses {
  const AttentionLayer& layer;

  __device__ const Bf16* query(int row, int head) const {
    const int per_head = layer.shape.gated ? 2 : 1;
    return layer.qkv +
           (int64_t{row} * (per_head * layer.shape.heads + 2 * layer.shape.kv_heads) + per_head * head) * kDim;
  }

  __device__ const Bf16* gate(int row, int head) const { return query(row, head) + kDim; }

  __device__ const Bf16* fresh(CachePart part, int row, int kv_head) const {
    return query(row, layer.shape.heads) + (part * layer.shape.kv_heads + kv_head) * kDim;
  }

  __device__ int64_t head_offset(int row, int head) const { return (int64_t{row} * layer.shape.heads + head) * kDim; }

  __device__ std::byte* cached(CachePart part, int slot, int position, int kv_head) const {
    const int64_t page = __ldg(layer.page_tables + slot * layer.pages_per_slot + position / kPageTokens);
    const int64_t row = ((page * layer.shape.kv_heads + kv_head) * 2 + part) * kPageTokens + position % kPageTokens;
    return layer.cache + row * (layer.fp8_cache ? kDim : 2 * kDim);
  }
};

// Two of a word's four E4M3 values as a bf16 pair. See codecs.cuh for the method.
__device__ __forceinline__ uint32_t widen_fp8(uint32_t word, int low, int high) {
  const uint32_t spread = __byte_perm(word, 0, 0x0404 | low << 4 | high << 12);
  const uint32_t tiny = (spread & 0x80008000) | (spread >> 4 & 0x07F007F0);
  const __nv_bfloat162 value = __hmul2(reinterpret_cast<const __nv_bfloat162&>(tiny), __float2bfloat162_rn(0x1p120F));
  return reinterpret_cast<const uint32_t&>(value);
}

__device__ __forceinline__ uint32_t widen_fp8(uint32_t word, int pair) {
  return widen_fp8(word, 2 * pair, 2 * pair + 1);
}

__device__ __forceinline__ uint4 widen_fp8(uint2 words) {
  return {widen_fp8(words.x, 0), widen_fp8(words.x, 1), widen_fp8(words.y, 0), widen_fp8(words.y, 1)};
}

// Fills `turns` with the cosine and sine of each frequency. The angle is rounded to f32, as in transformers.
__device__ __forceinline__ void compute_turns(float2* turns, const AttentionLayer& layer, int position,
                                              int thread = threadIdx.x, int threads = blockDim.x) {
  constexpr double kTwoPi = 6.283185307179586;
#pragma unroll 1
  for (int j = thread; j < layer.frequency_count; j += threads) {
    const double angle = static_cast<float>(position) * __ldg(layer.frequencies + j);
    __sincosf(static_cast<float>(angle - kTwoPi * rint(angle * (1 / kTwoPi))), &turns[j].y, &turns[j].x);
  }
}

// One head of one row, spread over a warp.
template <int kDim>
struct HeadVector {
  static constexpr int kPairs = kDim / 64;
  float2 pairs[kPairs];

  static __device__ __forceinline__ int dimension(int i) { return 64 * i + 2 * lane_index(); }

  __device__ __forceinline__ void load(const Bf16* source) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = unpack_bf16(load_pair(source + dimension(i)));
  }

  __device__ __forceinline__ void load_shared(const Bf16* source) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = unpack_bf16(*reinterpret_cast<const uint32_t*>(source + dimension(i)));
  }

  __device__ __forceinline__ void load(const float* source) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = *reinterpret_cast<const float2*>(source + dimension(i));
  }

  __device__ __forceinline__ void store(Bf16* target) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) store_pair(target + dimension(i), pairs[i].x, pairs[i].y);
  }

  __device__ __forceinline__ void store(float* target) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) *reinterpret_cast<float2*>(target + dimension(i)) = pairs[i];
  }

  __device__ __forceinline__ float dot(const HeadVector& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) sum += pairs[i].x * other.pairs[i].x + pairs[i].y * other.pairs[i].y;
    return lanes_sum(sum);
  }

  __device__ __forceinline__ void normalise(const HeadVector& scale, float eps) {
    const float factor = fast_rsqrt(dot(*this) / kDim + eps);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = {pairs[i].x * factor * scale.pairs[i].x, pairs[i].y * factor * scale.pairs[i].y};
    }
  }

  // `exchange` is shared memory that this warp has to itself: the dimensions that turn, rounded up to 64.
  __device__ __forceinline__ void rotate(const float2* turns, int count, float* exchange) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (64 * i < 2 * count) *reinterpret_cast<float2*>(exchange + dimension(i)) = pairs[i];
    }
    __syncwarp();
    const auto turned = [&](int d, float x) {
      const bool low = d < count;
      const float2 turn = turns[low ? d : min(d - count, count - 1)];
      const float other = exchange[low ? d + count : d - count];
      return d < 2 * count ? x * turn.x + (low ? -other : other) * turn.y : x;
    };
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (64 * i >= 2 * count) break;
      pairs[i] = {turned(dimension(i), pairs[i].x), turned(dimension(i) + 1, pairs[i].y)};
    }
    __syncwarp();
  }

  // Writes the vector as the cache holds it.
  __device__ __forceinline__ void cache(const AttentionLayer& layer, CachePart part, std::byte* target) const {
    layer.fp8_cache ? cache_as<true>(layer, part, target) : cache_as<false>(layer, part, target);
  }

  template <bool kFp8>
  __device__ __forceinline__ void cache_as(const AttentionLayer& layer, CachePart part, std::byte* target) const {
    if (!kFp8) return store(reinterpret_cast<Bf16*>(target));
    const float factor = __fdividef(1, part == kKeys ? layer.key_scale : layer.value_scale);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      *reinterpret_cast<uint16_t*>(target + dimension(i)) =
          __nv_cvt_float2_to_fp8x2({pairs[i].x * factor, pairs[i].y * factor}, __NV_SATFINITE, __NV_E4M3);
    }
  }
};

// The norms and the rotation of queries and keys.
template <int kDim>
class HeadTransform {
 public:
  __device__ __forceinline__ HeadTransform(const AttentionLayer& layer, const float2* turns)
      : layer_(layer), turns_(turns) {
    if (layer.q_norm) q_scale_.load(layer.q_norm);
    if (layer.k_norm) k_scale_.load(layer.k_norm);
  }

  __device__ __forceinline__ void query(HeadVector<kDim>& head, float* exchange) const {
    if (layer_.q_norm) head.normalise(q_scale_, layer_.q_eps);
    head.rotate(turns_, layer_.frequency_count, exchange);
  }

  __device__ __forceinline__ void key(HeadVector<kDim>& head, float* exchange) const {
    if (layer_.k_norm) head.normalise(k_scale_, layer_.k_eps);
    head.rotate(turns_, layer_.frequency_count, exchange);
  }

 private:
  const AttentionLayer& layer_;
  const float2* turns_;
  HeadVector<kDim> q_scale_ = {}, k_scale_ = {};  // left undefined, they would hold registers all through a loop
};

// Turns a product of a query and a cached key into a power of two's exponent.
__device__ __forceinline__ float score_factor(const AttentionLayer& layer) {
  return layer.score_scale * kLog2E * (layer.fp8_cache ? layer.key_scale : 1);
}

__device__ __forceinline__ float value_factor(const AttentionLayer& layer) {
  return layer.fp8_cache ? layer.value_scale : 1;
}

// Finite, so that the difference of two such scores is a number.
constexpr float kLowestScore = -1e30F;

template <typename Body>
void dispatch_head_dim(const AttentionLayer& layer, Body body) {
  dispatch<64, 128, 256>(layer.shape.head_dim, body);
}

}  // namespace sluice::cuda
