#pragma once

#include "backends/cuda/kernels/attention.cuh"

// The arithmetic of decode attention, which a team of two warps does on slices of the cache.
namespace sluice::cuda::attention_decode {

__device__ __forceinline__ void synchronise_team(int team) {
  asm volatile("bar.sync %0, 64;" ::"r"(2 + team) : "memory");
}

// Up to kSliceKeys keys and their values in shared memory, as the cache holds them, cut into panels.
template <int kDim, bool kFp8>
struct Slice {
  static constexpr int kKeyBytes = kFp8 ? kDim : 2 * kDim;
  static constexpr int kPieces = kKeyBytes / 16;
  static constexpr int kPanels = ceil_div(kKeyBytes, kPanelRowBytes);
  static constexpr int kKeysPerRow = ceil_div(kPanelRowBytes, kKeyBytes);  // of a panel

  uint32_t start;
  int keys;

  static SLUICE_PORTABLE constexpr int bytes(int keys) {
    return 2 * kPanels * ceil_div(keys, kKeysPerRow) * kPanelRowBytes;
  }

  __device__ __forceinline__ uint32_t address(CachePart part, unsigned key, unsigned piece) const {
    return start + (part * kPanels + piece / 8) * (bytes(keys) / (2 * kPanels)) +
           panel_offset(key / kKeysPerRow, key % kKeysPerRow * kPieces + piece % 8);
  }

  // One warp's half of the keys or the values. Each fragment has two pieces of each key: the first of keys 0 to 7, of
  // keys 8 to 15, then the same for the second.
  template <CachePart kPart>
  __device__ __forceinline__ void load(Fragment (&fragments)[kPieces / 4], int half) const {
    const uint32_t first = address(kPart, min(lane_index() % 16, keys - 1), half * kPieces / 2 + lane_index() / 16);
#pragma unroll
    for (int i = 0; i < kPieces / 4; ++i)
      load_matrices<kPart == kValues>(fragments[i], (first ^ i % 4 * 32) + i / 4 * (bytes(keys) / (2 * kPanels)));
  }
};

// One warp's half of the online softmax of a row. A lane has heads 2t and 2t + 1.
template <int kDim, bool kFp8>
class Softmax {
 public:
  using Keys = Slice<kDim, kFp8>;

  // A sum may run over its dimensions in any order, so the queries follow whichever the keys come in. `mailboxes` is
  // 512 bytes for each warp of the team, and is aligned to both.
  __device__ __forceinline__ Softmax(const Bf16* query, int warp, float4* mailboxes)
      : warp_(warp), mailbox_(shared_address(mailboxes + warp % 2 * 32 + lane_index())) {
    const int t = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(query + warp % 2 * (kDim / 2) + 16 * i);
      queries_[i] = kFp8 ? reinterpret_cast<const uint2*>(pairs)[t] : uint2{pairs[t], pairs[t + 4]};
    }
  }

  // Takes the slice's keys [first, end).
  template <bool kPlain>
  __device__ __forceinline__ void add(const AttentionLayer& layer, const Keys& slice, int first, int end) {
    Fragment fragments[kFragments];
    slice.template load<kKeys>(fragments, warp_ % 2);
    const float4 own = score(fragments);
    slice.template load<kValues>(fragments, warp_ % 2);
    const float4 other = swap(own);
    float scores[1][4] = {{own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w}}, weights[4];
    const float factor = kPlain ? score_factor(layer) : cap_scores(layer, scores);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = lane_index() / 4 + i / 2 * 8;
      weights[i] = key >= first && key < end ? scores[0][i] * factor : -INFINITY;
    }
    float correction[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float next = fmaxf(largest_[j], lanes_max<4, 32>(fmaxf(weights[j], weights[2 + j])));
      correction[j] = fast_exp2(largest_[j] - next);
      largest_[j] = next;
      weights[j] = fast_exp2(weights[j] - next);
      weights[2 + j] = fast_exp2(weights[2 + j] - next);
      total_[j] = total_[j] * correction[j] + weights[j] + weights[2 + j];
    }
    const uint32_t b0 = transpose(pack_bf16(weights[0], weights[1])), b1 = transpose(pack_bf16(weights[2], weights[3]));
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) sums_[i / 4][i % 4] *= correction[i % 2];
    add_values(fragments, end, b0, b1);
  }

  // For each head, the largest score and the sum of the weights.
  __device__ __forceinline__ void store_statistics(float2* statistics) const {
    const float4 both = {largest_[0], lanes_sum<4, 32>(total_[0]), largest_[1], lanes_sum<4, 32>(total_[1])};
    if (warp_ % 2 == 0 && lane_index() < 4) reinterpret_cast<float4*>(statistics)[lane_index()] = both;
  }

  template <int kStride>
  __device__ __forceinline__ void store_sums(float* sums) const {
    sums += lane_index() % 4 * 2 * kStride + warp_ % 2 * (kDim / 2) + lane_index() / 4 * (kFp8 ? 2 : 1);
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i)
      sums[i % 2 * kStride + i / 4 * 16 + i / 2 % 2 * (kFp8 ? 1 : 8)] = sums_[i / 4][i % 4];
  }

 private:
  static constexpr int kTiles = kDim / 32;
  static constexpr int kFragments = Keys::kPieces / 4;

  __device__ __forceinline__ float4 score(const Fragment (&keys)[kFragments]) const {
    float chains[2][4] = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint2 b = queries_[tile];
      if constexpr (kFp8) {
        const uint32_t upper = keys[tile / 2][tile % 2 * 2], lower = keys[tile / 2][tile % 2 * 2 + 1];
        mma(chains[tile % 2], {widen_fp8(upper, 0), widen_fp8(lower, 0), widen_fp8(upper, 1), widen_fp8(lower, 1)}, b.x,
            b.y);
      } else {
        mma(chains[tile % 2], keys[tile], b.x, b.y);
      }
    }
    return {chains[0][0] + chains[1][0], chains[0][1] + chains[1][1], chains[0][2] + chains[1][2],
            chains[0][3] + chains[1][3]};
  }

  // With the team's other warp. Each next writes to the mailbox that it has just read, so one barrier is enough.
  __device__ __forceinline__ float4 swap(float4 own) {
    *at_shared<float4>(mailbox_) = own;
    synchronise_team(warp_ / 2);
    mailbox_ ^= 512;
    return *at_shared<float4>(mailbox_);
  }

  // Values past the end are zeroed, since a weight of zero would not cancel a NaN.
  __device__ __forceinline__ void add_values(const Fragment (&values)[kFragments], int end, uint32_t b0, uint32_t b1) {
    const auto mask = [&](int key) { return key + 1 < end ? 0xFFFFFFFFU : key < end ? 0xFFFFU : 0; };
    const uint32_t masks[2] = {mask(lane_index() % 4 * 2), mask(lane_index() % 4 * 2 + 8)};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto v = [&](int i) { return values[kFp8 ? tile / 2 : tile][i] & masks[i % 2]; };
      if constexpr (kFp8) {
        const uint32_t early = v(tile % 2 * 2), late = v(tile % 2 * 2 + 1);
        mma(sums_[tile], {widen_fp8(early, 0, 2), widen_fp8(early, 1, 3), widen_fp8(late, 0, 2), widen_fp8(late, 1, 3)},
            b0, b1);
      } else {
        mma(sums_[tile], {v(0), v(2), v(1), v(3)}, b0, b1);
      }
    }
  }

  int warp_;
  uint32_t mailbox_;
  uint2 queries_[kTiles];
  float sums_[kTiles][4] = {};
  float largest_[2] = {kLowestScore, kLowestScore};
  float total_[2] = {};
};

// A head's softmax-weighted sum over some keys, spread over a warp; see AttentionPartials.
template <int kDim>
struct HeadSum {
  float2 statistics = {kLowestScore, 0};
  HeadVector<kDim> sums = {};

  __device__ __forceinline__ void load(const float2* its_statistics, const float* its_sums) {
    statistics = *its_statistics;
    sums.load(its_sums);
  }

  __device__ __forceinline__ void join(const HeadSum& other) {
    const float largest = fmaxf(statistics.x, other.statistics.x);
    const float a = fast_exp2(statistics.x - largest), b = fast_exp2(other.statistics.x - largest);
    statistics = {largest, a * statistics.y + b * other.statistics.y};
#pragma unroll
    for (int i = 0; i < sums.kPairs; ++i) {
      float2& sum = sums.pairs[i];
      sum = {a * sum.x + b * other.sums.pairs[i].x, a * sum.y + b * other.sums.pairs[i].y};
    }
  }
};

}  // namespace sluice::cuda::attention_decode
