#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/step_view.cuh"
#include "backends/cuda/kernels/tensor_core.cuh"

// What the decode and prefill kernels of attention share.
namespace sluice::cuda {

enum CachePart { kKeys, kValues };

__device__ __forceinline__ int64_t page_of(const AttentionLayer& layer, int slot, int position) {
  return __ldg(layer.page_tables + slot * layer.pages_per_slot + position / kPageTokens);
}

__device__ __forceinline__ int64_t cached_row(const AttentionLayer& layer, CachePart part, int slot, int position,
                                              int kv_head) {
  const int64_t head = page_of(layer, slot, position) * layer.shape.kv_heads + kv_head;
  return (head * 2 + part) * kPageTokens + position % kPageTokens;
}

__device__ __forceinline__ std::byte* cached_latent(const AttentionLayer& layer, int slot, int position) {
  const int64_t row = page_of(layer, slot, position) * kPageTokens + position % kPageTokens;
  return layer.cache + row * (layer.fp8_cache ? kLatentKeyDim : 2 * kLatentKeyDim);
}

__device__ __forceinline__ int first_visible(const AttentionLayer& layer, int position) {
  return max(layer.first_key, layer.window > 0 ? position + 1 - layer.window : 0);
}

// Where things lie in a layer's activations and cache. Here and below, kDim is the padded size of a head, and kPlain
// stands for AttentionLayer::plain.
template <int kDim, bool kPlain = false>
struct AttentionAddresses {
  const AttentionLayer& layer;

  __device__ int dim() const { return kPlain ? kDim : layer.shape.head_dim; }
  __device__ bool stores() const { return kPlain || layer.stores; }

  __device__ const Bf16* query(int row, int head) const {
    const int per_head = layer.shape.gated ? 2 : 1, others = stores() ? 2 * layer.shape.kv_heads : 0;
    return layer.qkv + (int64_t{row} * (per_head * layer.shape.heads + others) + per_head * head) * dim();
  }

  __device__ const Bf16* gate(int row, int head) const { return query(row, head) + dim(); }

  __device__ const Bf16* fresh(CachePart part, int row, int kv_head) const {
    return query(row, layer.shape.heads) + (part * layer.shape.kv_heads + kv_head) * dim();
  }

  __device__ int64_t padded_offset(int row, int head) const { return (int64_t{row} * layer.shape.heads + head) * kDim; }
  __device__ Bf16* output(int row, int head) const {
    return layer.output + (int64_t{row} * layer.shape.heads + head) * dim();
  }

  __device__ std::byte* cached(CachePart part, int slot, int position, int kv_head) const {
    return layer.cache + cached_row(layer, part, slot, position, kv_head) * (layer.fp8_cache ? kDim : 2 * kDim);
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

// Fills `turns` with the cosine and sine of each frequency, for one of the step's rows. The angle is rounded to f32,
// as in transformers.
__device__ __forceinline__ void compute_turns(float2* turns, const AttentionLayer& layer, int row, int position,
                                              int thread = threadIdx.x, int threads = blockDim.x) {
  constexpr double kTwoPi = 6.283185307179586;
#pragma unroll 1
  for (int j = thread; j < layer.frequency_count; j += threads) {
    float place = position;
    if (layer.axes) {  // all three are asked for at once, without waiting for the axis
      const RowExtras extras = load_struct(layer.step.extras + row);
      const int axis = __ldg(layer.axes + j);
      const float shift = axis == 0 ? extras.shifts[0] : axis == 1 ? extras.shifts[1] : extras.shifts[2];
      place = extras.shifts_from_zero ? shift : place + shift;
    }
    const double angle = place * __ldg(layer.frequencies + j);
    float2 turn;
    __sincosf(static_cast<float>(angle - kTwoPi * rint(angle * (1 / kTwoPi))), &turn.y, &turn.x);
    turns[j] = {turn.x * layer.rotary_gain, turn.y * layer.rotary_gain};
  }
}

// One head of one row, spread over a warp.
template <int kDim>
struct HeadVector {
  static constexpr int kPairs = kDim / 64;
  float2 pairs[kPairs];

  static __device__ __forceinline__ int dimension(int i) { return 64 * i + 2 * lane_index(); }

  static __device__ __forceinline__ bool within(int i, int dim) { return dim == kDim || dimension(i) < dim; }

  // Loads are padded from `dim` on.
  __device__ __forceinline__ void load(const Bf16* source, int dim) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = unpack_bf16(within(i, dim) ? load_pair(source + dimension(i)) : 0);
  }

  __device__ __forceinline__ void load_shared(const Bf16* source) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = unpack_bf16(*reinterpret_cast<const uint32_t*>(source + dimension(i)));
  }

  __device__ __forceinline__ void load(const float* source, int dim = kDim) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[i] = within(i, dim) ? *reinterpret_cast<const float2*>(source + dimension(i)) : float2{};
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

  __device__ __forceinline__ HeadVector operator*(float factor) const {
    HeadVector product;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) product.pairs[i] = {pairs[i].x * factor, pairs[i].y * factor};
    return product;
  }

  friend __device__ __forceinline__ void accumulate(HeadVector& sum, float factor, const HeadVector& values) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      sum.pairs[i].x += factor * values.pairs[i].x, sum.pairs[i].y += factor * values.pairs[i].y;
  }

  __device__ __forceinline__ void normalise(const HeadVector& scale, float eps, int dim) {
    const float factor = fast_rsqrt(dot(*this) / dim + eps);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = {pairs[i].x * factor * scale.pairs[i].x, pairs[i].y * factor * scale.pairs[i].y};
    }
  }

  // `exchange` is shared memory that this warp has to itself: the dimensions that turn, rounded up to 64.
  __device__ __forceinline__ void rotate(const float2* turns, int count, bool interleaved, float* exchange) {
    if (interleaved) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if (dimension(i) >= 2 * count) break;
        const float2 x = pairs[i], turn = turns[dimension(i) / 2];
        pairs[i] = {x.x * turn.x - x.y * turn.y, x.y * turn.x + x.x * turn.y};
      }
      return;
    }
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

// What happens to queries, keys and values before they meet.
template <int kDim, bool kPlain>
class HeadTransform {
 public:
  __device__ __forceinline__ HeadTransform(const AttentionLayer& layer, const float2* turns)
      : layer_(layer), turns_(turns) {
    if (layer.q_norm) q_scale_.load(layer.q_norm, dim());
    if (layer.k_norm) k_scale_.load(layer.k_norm, dim());
  }

  __device__ __forceinline__ void query(HeadVector<kDim>& head, int position, float* exchange) const {
    if (layer_.q_norm) head.normalise(q_scale_, layer_.q_eps, dim());
    rotate(head, exchange);
    if (kPlain || layer_.growth_period == 0) return;
    const float growth = 1 + layer_.growth_slope * __logf(1 + position / layer_.growth_period);
#pragma unroll
    for (float2& pair : head.pairs) pair = {pair.x * growth, pair.y * growth};
  }

  __device__ __forceinline__ void for_cache(CachePart part, HeadVector<kDim>& head, float* exchange) const {
    if (part == kKeys) {
      if (layer_.k_norm) head.normalise(k_scale_, layer_.k_eps, dim());
      rotate(head, exchange);
    } else if (!kPlain && layer_.v_norm) {
      HeadVector<kDim> scale;
      scale.load(layer_.v_norm, dim());
      head.normalise(scale, layer_.v_eps, dim());
    }
  }

 private:
  __device__ __forceinline__ int dim() const { return AttentionAddresses<kDim, kPlain>{layer_}.dim(); }

  __device__ __forceinline__ void rotate(HeadVector<kDim>& head, float* exchange) const {
    head.rotate(turns_, layer_.frequency_count, !kPlain && layer_.interleaved, exchange);
  }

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

// Weights may exceed 1 by so many powers of two, which spares the sums nearly all corrections (FlashAttention-4).
constexpr float kScoreSlack = 8;

// Some dimensions of a softmax-weighted sum over some keys; see AttentionPartials.
template <typename Sums>
struct PartialSum {
  Sums sums;
  float2 statistics;

  static __device__ __forceinline__ PartialSum none() { return {{}, {kLowestScore, 0}}; }

  // With at(0) to at(kCount - 1), which are over other keys, by their log-sum-exp.
  template <int kCount, typename At>
  __device__ __forceinline__ void join(At at) {
    float largest = statistics.x;
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest = fmaxf(largest, at(i).statistics.x);
    const float correction = fast_exp2(statistics.x - largest);
    sums = sums * correction;
    statistics = {largest, statistics.y * correction};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const PartialSum other = at(i);
      const float weight = fast_exp2(other.statistics.x - largest);
      statistics.y += weight * other.statistics.y;
      accumulate(sums, weight, other.sums);
    }
  }

  __device__ __forceinline__ void join(const PartialSum& other) {
    join<1>([&](int) { return other; });
  }
};

// Applies the soft cap, if there is one, to tiles of products. Returns what then takes the place of score_factor.
template <int kTiles>
__device__ __forceinline__ float cap_scores(const AttentionLayer& layer, float (&scores)[kTiles][4]) {
  if (layer.soft_cap == 0) return score_factor(layer);
  const float outer = layer.soft_cap * kLog2E, inner = __fdividef(score_factor(layer), outer);
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) scores[i / 4][i % 4] = rough_tanh(scores[i / 4][i % 4] * inner);
  return outer;
}

// In one of a thread's two rows of C, keeps the columns from `first` to `last`, counted from the thread's first.
template <int kTiles>
__device__ __forceinline__ void hide_scores(float (&scores)[kTiles][4], int half, int first, int last) {
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    if (const int column = i / 2 * 8 + i % 2; column < first || column > last)
      scores[i / 2][2 * half + i % 2] = -INFINITY;
  }
}

// What a head's sink adds to a sum of weights that are relative to `largest`.
__device__ __forceinline__ float sink_weight(const AttentionLayer& layer, int head, float largest) {
  return layer.sinks ? fast_exp2(kLog2E * __ldg(layer.sinks + head) - largest) : 0;
}

// Turns a head's weighted sum of cached values into its output; see AttentionPartials::statistics.
__device__ __forceinline__ float output_factor(const AttentionLayer& layer, int head, float2 statistics) {
  return __fdividef(value_factor(layer), statistics.y + sink_weight(layer, head, statistics.x));
}

// The online softmax of a thread's two rows of C.
struct RowSoftmax {
  float largest[2] = {kLowestScore, kLowestScore};
  float total[2] = {};
  float correction[2];  // of the sums so far

  // Turns scores into weights.
  template <int kTiles>
  __device__ __forceinline__ void weigh(float (&scores)[kTiles][4], float factor) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float next = -INFINITY;
#pragma unroll
      for (int n = 0; n < kTiles; ++n) next = fmaxf(next, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
      next = lanes_max<1, 4>(next) * factor;
      if (next < largest[half] + kScoreSlack) next = largest[half];
      correction[half] = fast_exp2(largest[half] - next);
      largest[half] = next;
      total[half] *= correction[half];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(fmaf(score, factor, -next));
        total[half] += score;
      }
    }
  }

  __device__ __forceinline__ bool corrects() const {
    return __any_sync(kAllLanes, correction[0] != 1 || correction[1] != 1);
  }

  template <int kTiles>
  __device__ __forceinline__ void correct(float (&sums)[kTiles][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][i % 4] *= correction[i / 2 % 2];
  }
};

// Calls `body` with kDim, which is 256 at most unless kWider lists more.
template <int... kWider, typename Body>
void dispatch_head_dim(const AttentionLayer& layer, Body body) {
  dispatch<64, 128, 256, kWider...>(padded_dim(layer.shape.head_dim), body);
}

}  // namespace sluice::cuda
