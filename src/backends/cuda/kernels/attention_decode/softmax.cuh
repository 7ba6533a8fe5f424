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
    return start + (part * kPanels + piece / 8) * panel_bytes() +
           panel_offset(key / kKeysPerRow, key % kKeysPerRow * kPieces + piece % 8);
  }

  __device__ __forceinline__ int panel_bytes() const { return bytes(keys) / (2 * kPanels); }
};

// Loads one warp's half of a slice, whose addresses it works out once for all of that size.
template <int kDim, bool kFp8>
class SliceReader {
 public:
  static constexpr int kFragments = Slice<kDim, kFp8>::kPieces / 4;

  // A fragment has two pieces of each key. Of its four matrices, those with this bit are of keys 8 to 15.
  static constexpr int later_keys(CachePart part) { return part == kValues && !kFp8 ? 2 : 1; }

  __device__ __forceinline__ SliceReader(const Slice<kDim, kFp8>& slice, int half) : panel_bytes_(slice.panel_bytes()) {
    for (const CachePart part : {kKeys, kValues}) {
      const int matrix = lane_index() / 8, key = lane_index() % 8 + (matrix & later_keys(part) ? 8 : 0);
      const int piece = half * 2 * kFragments + ((matrix & ~later_keys(part)) != 0);
      rows_[part] = in_register(slice.address(part, min(key, slice.keys - 1), piece));
    }
  }

  // From a slice that lies `offset` further on, which is a multiple of 1 KiB.
  template <CachePart kPart>
  __device__ __forceinline__ void load(Fragment (&fragments)[kFragments], uint32_t offset) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      load_matrices<kPart == kValues>(fragments[i], (rows_[kPart] + offset ^ i % 4 * 32) + i / 4 * panel_bytes_);
  }

 private:
  uint32_t rows_[2];
  int panel_bytes_;
};

// One warp's half of the online softmax of a row. A lane has heads 2t and 2t + 1.
template <int kDim, bool kFp8>
class Softmax {
 public:
  using Reader = SliceReader<kDim, kFp8>;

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
  __device__ __forceinline__ void add(const AttentionLayer& layer, const Reader& slice, uint32_t offset, int first,
                                      int end) {
    Fragment fragments[kFragments];
    slice.template load<kKeys>(fragments, offset);
    const float4 own = score(fragments);
    const float4 other = swap(own);
    float scores[1][4] = {{own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w}}, weights[4];
    const float factor = kPlain ? score_factor(layer) : cap_scores(layer, scores);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = lane_index() / 4 + i / 2 * 8;
      weights[i] = key >= first && key < end ? scores[0][i] * factor : -INFINITY;
    }
    const auto exceeds = [&](int j) { return fmaxf(weights[j], weights[2 + j]) > largest_[j] + kScoreSlack; };
    if (__any_sync(kAllLanes, exceeds(0) | exceeds(1))) raise_largest(weights);
    slice.template load<kValues>(fragments, offset);
#pragma unroll
    for (int i = 0; i < 4; ++i) total_[i % 2] += weights[i] = fast_exp2(weights[i] - largest_[i % 2]);
    const uint32_t b0 = transpose(pack_bf16(weights[0], weights[1])), b1 = transpose(pack_bf16(weights[2], weights[3]));
    if (end < kSliceKeys) clear_values(fragments, end);
    add_values(fragments, b0, b1);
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
  static constexpr int kFragments = Reader::kFragments;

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

  __device__ __forceinline__ void raise_largest(const float (&scores)[4]) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float next = fmaxf(largest_[j], lanes_max<4, 32>(fmaxf(scores[j], scores[2 + j])));
      const float correction = fast_exp2(largest_[j] - next);
      largest_[j] = next;
      total_[j] *= correction;
#pragma unroll
      for (float(&tile)[4] : sums_) tile[j] *= correction, tile[2 + j] *= correction;
    }
  }

  // Those from key `end` on, since a weight of zero would not cancel a NaN.
  static __device__ __forceinline__ void clear_values(Fragment (&values)[kFragments], int end) {
    const auto mask = [&](int key) { return key + 1 < end ? 0xFFFFFFFFU : key < end ? 0xFFFFU : 0; };
    const uint32_t masks[2] = {mask(lane_index() % 4 * 2), mask(lane_index() % 4 * 2 + 8)};
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) values[i / 4][i % 4] &= masks[i / Reader::later_keys(kValues) % 2];
  }

  __device__ __forceinline__ void add_values(const Fragment (&values)[kFragments], uint32_t b0, uint32_t b1) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if constexpr (kFp8) {
        const uint32_t early = values[tile / 2][tile % 2 * 2], late = values[tile / 2][tile % 2 * 2 + 1];
        mma(sums_[tile], {widen_fp8(early, 0, 2), widen_fp8(early, 1, 3), widen_fp8(late, 0, 2), widen_fp8(late, 1, 3)},
            b0, b1);
      } else {
        mma(sums_[tile], values[tile], b0, b1);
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

}  // namespace sluice::cuda::attention_decode
