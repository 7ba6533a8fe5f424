#pragma once

#include "backends/cuda/kernels/attention.cuh"

// Attention for heads of 512 and for latent caches, in decode and prefill alike. A block takes some queries that read
// one KV head, be they of one row or of several. Four warps copy keys and values, and eight attend.
namespace sluice::cuda {

void launch_wide_wgmma(const AttentionWide& layer, const Queue& queue);

// Some rows of a sequence, and the keys that a block takes for them.
struct WideSpan {
  int first_row, rows;
  int slot;
  int position;
  int begin, end;
  int first_partial;
};

// What the `mma` and `wgmma` kernels share. A stage holds kTile keys, or their values, and a block has as many queries.
template <bool kLatent, int kTile>
class WideBlock {
 public:
  static constexpr int kWarps = 8, kLoaders = 128, kThreads = 32 * kWarps + kLoaders;
  static constexpr int kKeyDim = kLatent ? kLatentKeyDim : kWideDim, kPanels = kKeyDim / 64;
  static constexpr int kPanelBytes = kTile * kPanelRowBytes, kStageBytes = kPanels * kPanelBytes;

  static dim3 blocks(const AttentionWide& layer, const Queue& queue) {
    return dim3(wide_blocks(layer.shape, layer.span_rows, kTile),
                layer.decodes ? layer.parallel_ranges : queue.counts.query_tiles);
  }

 protected:
  using Scores = float[kTile / 8][4];

  __device__ __forceinline__ WideBlock(const AttentionWide& layer, const Ring& ring)
      : layer_(layer),
        ring_(ring),
        group_(layer.shape.heads / layer.shape.kv_heads),
        kv_head_(blockIdx.x % layer.shape.kv_heads),
        first_query_((gridDim.x - 1 - blockIdx.x) / layer.shape.kv_heads * kTile) {
    ring_.initialise(32 * kWarps, kLoaders);  // every lane arrives, since racecheck follows only a thread's own arrival
  }

  template <typename Body>
  __device__ __forceinline__ void for_each_span(uint64_t* stamp, Body body) const {
    int next = blockIdx.y;
    do {
      const bool first = next == blockIdx.y;
      const WideSpan span = visible(layer_.decodes ? key_range(next) : query_tile(next));
      if (first) await_predecessor(stamp);
      if (uniform(first_query_ < span.rows * group_)) body(span);
    } while (uniform(next) != 0);
  }

  __device__ __forceinline__ void load(uint64_t* stamp) {
    for_each_span(stamp, [&](const WideSpan& span) {
      for (int first = span.begin; first < span.end; first += kTile) {
#pragma unroll 1
        for (int part = 0; part < (kLatent ? 1 : 2); ++part, ring_.advance()) fill_stage(span, CachePart(part), first);
      }
    });
    await_all_copies();
  }

  __device__ __forceinline__ void release_stage() {
    ring_.free().arrive();
    ring_.advance();
  }

  struct Query {
    bool live;  // otherwise it repeats the last
    int row, head;
  };

  // The block's `index`th.
  __device__ __forceinline__ Query query(const WideSpan& span, int index) const {
    const int count = span.rows * group_, held = min(first_query_ + index, count - 1);
    return {first_query_ + index < count, held / group_, kv_head_ * group_ + held % group_};
  }

  __device__ __forceinline__ const Bf16* address(const WideSpan& span, const Query& query) const {
    return layer_.queries + (int64_t{span.first_row + query.row} * layer_.shape.heads + query.head) * kKeyDim;
  }

  // Turns the scores of the keys from `key` on into weights, for a thread's two queries.
  __device__ __forceinline__ void weigh(Scores& scores, RowSoftmax& softmax, const WideSpan& span, const int (&rows)[2],
                                        int key) const {
    const float factor = kLatent ? score_factor(layer_) : cap_scores(layer_, scores);
    const int own_key = key + lane_index() % 4 * 2;
    if (key + kTile > min(span.position, span.end) || (!kLatent && layer_.window + layer_.first_key > 0)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int position = span.position + rows[half];
        hide_scores(scores, half, kLatent ? 0 : first_visible(layer_, position) - own_key,
                    min(position, span.end - 1) - own_key);
      }
    }
    softmax.weigh(scores, factor);
  }

  // A warp's columns from `first_column` on of the 16 queries from `first` on. Only column 0 needs `largest`.
  template <int kTiles>
  __device__ __forceinline__ void store(const WideSpan& span, int first, int first_column,
                                        const float (&sums)[kTiles][4], const RowSoftmax& softmax) const {
    const AttentionShape& shape = layer_.shape;
    const int column = first_column + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = lanes_sum<1, 4>(softmax.total[half]), scale = __fdividef(value_factor(layer_), total);
      const Query own = query(span, first + lane_index() / 4 + 8 * half);
      if (!own.live) continue;
      if (layer_.decodes) {
        const int64_t partial = (span.first_partial + own.row) * shape.heads + own.head;
        float2* output = reinterpret_cast<float2*>(layer_.partials.sums + partial * kWideDim + column);
#pragma unroll
        for (int n = 0; n < kTiles; ++n) output[4 * n] = {sums[n][2 * half], sums[n][2 * half + 1]};
        if (column == 0)
          reinterpret_cast<float2*>(layer_.partials.statistics)[partial] = {softmax.largest[half], total};
      } else {
        Bf16* output = layer_.output + (int64_t{span.first_row + own.row} * shape.heads + own.head) * shape.head_dim;
#pragma unroll
        for (int n = 0; n < kTiles; ++n) {
          if (column + 8 * n < shape.head_dim)
            store_pair(output + column + 8 * n, sums[n][2 * half] * scale, sums[n][2 * half + 1] * scale);
        }
      }
    }
  }

  const AttentionWide& layer_;
  Ring ring_;

 private:
  // These two set `index` to the block's next, or 0.
  __device__ __forceinline__ WideSpan key_range(int& index) const {
    const KeyRange range = load_struct(layer_.step.key_ranges + index);
    index = range.next;
    const int position = position_of(layer_.step, range.sequence.slot, range.offset + range.first_row);
    return {range.sequence.first_row + range.first_row,
            range.rows,
            range.sequence.slot,
            position,
            range.begin,
            range.end,
            range.first_partial};
  }

  __device__ __forceinline__ WideSpan query_tile(int& index) const {
    const RowSpan tile = load_struct(layer_.step.query_tiles + index);
    index = 0;
    return {tile.first_row, tile.rows, tile.slot, tile.position, 0, KeyRange::kAll};
  }

  __device__ __forceinline__ WideSpan visible(WideSpan span) const {
    const int first = first_visible(layer_, span.position + first_query_ / group_);
    const int last_row = min((first_query_ + kTile - 1) / group_, span.rows - 1);
    span.begin = uniform(max(span.begin, first / kSliceKeys * kSliceKeys));
    span.end = uniform(min(span.end, span.position + last_row + 1));
    return span;
  }

  // Rows past the end are zeroed, since a weight of zero would not cancel a NaN that a page's last owner left.
  __device__ __forceinline__ void fill_stage(const WideSpan& span, CachePart part, int first) const {
    constexpr int kRounds = kTile / 16;
    const int first_row = threadIdx.x % kLoaders / 8, piece = threadIdx.x % 8;
    const std::byte* sources[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int key = min(first + first_row + 16 * round, span.end - 1);
      sources[round] = kLatent ? cached_latent(layer_, span.slot, key)
                               : AttentionAddresses<kWideDim>{layer_}.cached(part, span.slot, key, kv_head_);
    }
    ring_.await_free();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const bool live = first + first_row + 16 * round < span.end;
      const uint32_t target = ring_.data() + panel_offset(first_row, piece) + round * 2048;
      if (layer_.fp8_cache) {
        uint2 codes[kPanels];
#pragma unroll
        for (int i = 0; i < kPanels; ++i)
          codes[i] = live ? __ldcg(reinterpret_cast<const uint2*>(sources[round]) + 8 * i + piece) : uint2{};
#pragma unroll
        for (int i = 0; i < kPanels; ++i) *at_shared<uint4>(target + i * kPanelBytes) = widen_fp8(codes[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kPanels; ++i)
          copy_async(target + i * kPanelBytes, sources[round] + 128 * i + 16 * piece, live);
      }
    }
    layer_.fp8_cache ? ring_.full().arrive() : ring_.full().arrive_after_copies();
  }

  int group_;  // query heads of a KV head
  int kv_head_;
  int first_query_;  // among a span's [row][head of the group]; the last have the most keys, and start first
};

}  // namespace sluice::cuda
