#pragma once

#include "backends/cuda/kernels/gemm_work.cuh"
#include "backends/cuda/kernels/pipeline.cuh"

namespace sluice::cuda {

// Turns an item's sums into outputs. The warps lay their sums out in shared memory, a chunk of tokens at a time. In
// each pass over the chunk a thread then takes four neighbouring features of kRounds tokens, and adds up the splits of
// K.
//
// With few rows the epilogue is on the step's critical path, so what a pass needs is loaded before its sums exist.
template <int kTokens, int kStrips>
class GemmEpilogue {
 public:
  using Sums = float[kStrips][kTokens / 8][4];

  __device__ __forceinline__ GemmEpilogue(const Gemm& gemm, const GemmItem& item, float* buffer)
      : gemm_(gemm), tiling_(gemm.tiling), group_(item.group), index_(item.index) {
    const GemmSegment& segment = gemm.segments[item.segment];
    const int feature = item.first_strip * kStripRows + own_feature();
    const bool live = own_feature() < item.strips * kStripRows && feature < segment.width * (gemm.swiglu ? 2 : 1);
    live_tokens_ = live ? group_.count : 0;
    wide_ = segment.wide;
    stride_ = segment.stride;
    output_ =
        segment.output + (int64_t{group_.first} * stride_ + (gemm.swiglu ? feature / 2 : feature)) * (wide_ ? 4 : 2);
    row_scales_ = norm_scales_ = {};
    if (live) row_scales_ = __ldg(reinterpret_cast<const float4*>(segment.weights[group_.expert].row_scales + feature));
    if (live && gemm.output_norm.scaled)
      norm_scales_ = __ldg(reinterpret_cast<const float4*>(gemm.output_norm.scale + feature));

    const int warp = thread_ / 32;
    laid_ = shared_address(buffer) + (warp >> strip_warp_bits()) * part_bytes() +
            static_cast<int>(thread_ % 32) % 4 * 2 * row_bytes() +
            4 * ((warp & (1 << strip_warp_bits()) - 1) * kStrips * kStripRows + static_cast<int>(thread_ % 32) / 4 * 2);
    taken_ = shared_address(buffer) + 4 * min(own_feature(), (features() + kSumPadding) - 4);
    pin(live_tokens_, stride_, output_, laid_, taken_);
  }

  __device__ __forceinline__ void load_residuals() {
    if (gemm_.residual) load_residuals(0);
  }

  __device__ __forceinline__ void store(const Sums& sums, const InputSquares<kTokens>& squares, bool buffer_was_used) {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) factors_[i] = squares.factors(gemm_, i);
    const int splits = gemm_.splits_of(index_), pass_tokens = min(kRounds * round_tokens(), kChunk);
    const auto begin_chunk = [&](int first) {
      if (first > 0 || buffer_was_used) synchronise_first<kThreads>();
      lay_out(sums, first);
      synchronise_first<kThreads>();
    };
    begin_chunk(0);
#pragma unroll 1
    for (int first = 0; first < group_.count; first += pass_tokens) {
      if (kChunk < kTokens && first > 0 && first % kChunk == 0) begin_chunk(first);
      float4 totals[kRounds];
      add_parts(totals, first);
      if (splits == 1 || join_splits(totals, first, splits)) finish(totals, first, first + pass_tokens);
    }
  }

 private:
  static constexpr int kChunk = mma_chunk_tokens(kTokens, kStrips);
  static constexpr int kThreads = 32 * kGemmWarps;
  static constexpr int kSquares = InputSquares<kTokens>::kCount;
  static constexpr int kRounds = kTokens == 8 ? 1 : kTokens == 16 ? 2 : 4;

  __device__ __forceinline__ int strip_warp_bits() const { return tiling_.strip_warp_bits; }
  __device__ __forceinline__ int token_lane_bits() const {
    return strip_warp_bits() + 2 + (kStrips > 2 ? 2 : kStrips - 1);
  }
  __device__ __forceinline__ int features() const { return kStrips * kStripRows << strip_warp_bits(); }
  __device__ __forceinline__ int token_lanes() const { return 1 << token_lane_bits(); }
  __device__ __forceinline__ int round_tokens() const { return kThreads >> token_lane_bits(); }
  __device__ __forceinline__ int own_feature() const { return 4 * (thread_ & token_lanes() - 1); }

  __device__ __forceinline__ int token(int first, int round) const {
    return first + (thread_ >> token_lane_bits()) + round * round_tokens();
  }

  __device__ __forceinline__ bool has(int first, int round) const {
    return token(first, round) < min(live_tokens_, first + kChunk);
  }

  // A residual and a staged copy are laid out as the one output is.
  template <typename T>
  __device__ __forceinline__ T* beside_output(const void* array, int token) const {
    const int64_t distance = static_cast<const std::byte*>(array) - gemm_.segments[0].output;
    return reinterpret_cast<T*>(output_ + 2 * token * stride_ + distance);
  }

  // Of the pass that starts at token `first`.
  __device__ __forceinline__ void load_residuals(int first) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      residuals_[round] =
          has(first, round) ? __ldcg(beside_output<uint2>(gemm_.residual, token(first, round))) : uint2{};
    }
  }

  __device__ __forceinline__ float4* split_sum(int item, int token) const {
    return reinterpret_cast<float4*>(gemm_.split_sums) +
           ((item * tiling_.tokens + token) * features() + own_feature()) / 4U;
  }

  __device__ __forceinline__ int row_bytes() const { return 4 * (features() + kSumPadding); }
  __device__ __forceinline__ int part_bytes() const { return row_bytes() * (kTokens == 8 ? tiling_.tokens : kChunk); }

  __device__ __forceinline__ void lay_out(const Sums& sums, int first) const {
#pragma unroll
    for (int tile = 0; tile < kTokens / 8; ++tile) {
      if (kChunk < kTokens && 8 * tile / kChunk * kChunk != first) continue;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if (kTokens == 8 && static_cast<int>(thread_ % 32) % 4 * 2 + j >= group_.count) continue;
        float2* row = at_shared<float2>(laid_ + (8 * tile % kChunk + j) * row_bytes());
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          row[strip * kStripRows / 2] = {sums[strip][tile][j], sums[strip][tile][2 + j]};
      }
    }
  }

  // Threads without a token read the chunk's last, which saves predicates.
  __device__ __forceinline__ void add_parts(float4 (&totals)[kRounds], int first) const {
    const int parts = kGemmWarps >> strip_warp_bits(), last = (kTokens == 8 ? tiling_.tokens : kChunk) - 1;

    const auto part = [&](int index, int round) {
      return *at_shared<float4>(taken_ + index * part_bytes() + min(token(first % kChunk, round), last) * row_bytes());
    };
#pragma unroll
    for (int round = 0; round < kRounds; ++round) totals[round] = part(0, round);
#pragma unroll
    for (int done = 1; done < kGemmWarps; done *= 2) {
      if (done == parts) break;
      // The more parts, the fewer features, and so the fewer rounds.
      constexpr int kWidest = kStrips == 3 ? 4 : kStrips;
      const int rounds = min(ceil_div(kChunk * kWidest, 16 * done), kRounds);
#pragma unroll
      for (int i = 0; i < done * rounds; ++i) accumulate(totals[i % rounds], 1, part(done + i / rounds, i % rounds));
    }
  }

  // Each warp's share of the output is finished by one of the blocks that split K, which all run at once. The others
  // send it their sums. An empty place holds kNoSum, so the data is its own signal, and no fence or counter is needed.
  __device__ __forceinline__ bool join_splits(float4 (&totals)[kRounds], int first, int splits) const {
    const int own = index_ % splits;
    if (own != uniform(thread_ / 32) % splits) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (has(first, round)) __stcg(split_sum(index_, token(first, round)), totals[round]);
      }
      return false;
    }

    constexpr int kBatch = kTokens > 32 ? 1 : 2;  // splits awaited at once
    const float4 empty = {__uint_as_float(kNoSum), __uint_as_float(kNoSum), __uint_as_float(kNoSum),
                          __uint_as_float(kNoSum)};
#pragma unroll 1
    for (int done = 0; done < splits - 1; done += kBatch) {
      const auto wanted = [&](int i) { return done + i / kRounds < splits - 1 && has(first, i % kRounds); };
      const auto place = [&](int i) {
        const int other = done + i / kRounds;
        return split_sum(index_ - own + other + (other >= own), token(first, i % kRounds));
      };
      uint4 parts[kBatch * kRounds];
      for (uint32_t largest = kNoSum; __any_sync(kAllLanes, largest == kNoSum);) {
#pragma unroll
        for (int i = 0; i < kBatch * kRounds; ++i)
          parts[i] = wanted(i) ? load_afresh(reinterpret_cast<const uint4*>(place(i))) : uint4{};
        largest = 0;
#pragma unroll
        for (const uint4& part : parts) largest = max(largest, max(max(part.x, part.y), max(part.z, part.w)));
      }
#pragma unroll
      for (int i = 0; i < kBatch * kRounds; ++i) {
        accumulate(totals[i % kRounds], 1, reinterpret_cast<const float4&>(parts[i]));
        if (wanted(i)) __stcg(place(i), empty);
      }
    }
    return true;
  }

  template <typename T>
  static __device__ __forceinline__ void store_global(T* address, T value) {
    __builtin_assume(__isGlobal(address));
    *address = value;
  }

  __device__ __forceinline__ void finish(float4 (&totals)[kRounds], int first, int next) {
    const Staging& output_norm = gemm_.output_norm;
    const float factors = factors_[0];
#pragma unroll
    for (int i = 1; i < kSquares; ++i) factors_[i - 1] = next % 32 == 0 ? factors_[i] : factors_[i - 1];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const float4 x = totals[round] * __shfl_sync(kAllLanes, factors, token(first, round));
      totals[round] = {x.x * row_scales_.x, x.y * row_scales_.y, x.z * row_scales_.z, x.w * row_scales_.w};
    }
    if (gemm_.residual) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) accumulate(totals[round], 1, unpack_bf16(residuals_[round]));
      load_residuals(next);
    }

    // Values are computed for all rounds, so that only the stores are conditional.
    const auto store_rounds = [&](auto address, auto value) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const auto stored = value(totals[round]);
        if (has(first, round)) store_global(address(token(first, round)), stored);
      }
    };
    const auto narrowed = [](float4 x) { return uint2{pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)}; };
    if (gemm_.swiglu) {
      return store_rounds([&](int token) { return reinterpret_cast<uint32_t*>(output_ + 2 * token * stride_); },
                          [](float4 x) { return pack_bf16(silu(x.x) * x.y, silu(x.z) * x.w); });
    }
    if (wide_) {
      return store_rounds([&](int token) { return reinterpret_cast<float4*>(output_ + 4 * token * stride_); },
                          [](float4 x) { return x; });
    }
    store_rounds([&](int token) { return reinterpret_cast<uint2*>(output_ + 2 * token * stride_); }, narrowed);
    if (!output_norm.scaled) return;
    store_rounds(
        [&](int token) { return beside_output<uint2>(output_norm.scaled, token); },
        [&](float4 x) {
          return narrowed({x.x * norm_scales_.x, x.y * norm_scales_.y, x.z * norm_scales_.z, x.w * norm_scales_.w});
        });

    float sums[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      sums[round] = has(first, round) ? dot(totals[round], totals[round]) : 0;
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit >= 4 && bit >= token_lanes()) break;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) sums[round] += __shfl_xor_sync(kAllLanes, sums[round], bit);
    }
    // Lane r of a token's lanes reports round r.
    const int round = static_cast<int>(thread_ % 32) & token_lanes() - 1;
    float sum = sums[0];
#pragma unroll
    for (int i = 1; i < kRounds; ++i) sum = round == i ? sums[i] : sum;
    if (round < kRounds && has(first, round)) add_squares(output_norm, group_.first + token(first, round), sum);
  }

  const unsigned thread_ = fresh_thread_index();
  const Gemm& gemm_;
  const GemmTiling& tiling_;
  TokenGroup group_;
  int index_;
  uint32_t laid_, taken_;  // where this thread writes and reads the buffer
  int live_tokens_;        // 0 in a thread without features
  bool wide_;
  int stride_;
  std::byte* output_;
  float4 row_scales_, norm_scales_;
  float factors_[kSquares];  // as InputSquares has them, from the current pass on
  uint2 residuals_[kRounds];
};

}  // namespace sluice::cuda
