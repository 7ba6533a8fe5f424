#include "backends/cuda/kernels/attention.cuh"

// Causal attention for prompt chunks, after FlashAttention-3 (Shah et al., arXiv 2407.08608). A block takes one tile of
// one head's queries. One warpgroup copies pages of keys and values; the others each take 64 queries, and drift apart
// so that one's softmax hides behind the other's products.
namespace sluice::cuda {
namespace {

constexpr int kPrepareWarps = 8;

// A block prepares one row.
template <int kDim>
__global__ void __launch_bounds__(32 * kPrepareWarps)
    attention_prepare_kernel(const __grid_constant__ AttentionPrepare layer, uint64_t* stamp) {
  __shared__ float2 turns[kDim / 2];
  __shared__ __align__(8) float exchange[kPrepareWarps][kDim];
  const AttentionAddresses<kDim> at{layer};
  const int warp = warp_index(), index = __ldcg(&layer.step.counts->decode_rows) + blockIdx.x;
  const Row row = load_struct(layer.step.rows + index);
  const int position = position_of(layer.step, row);
  const HeadTransform<kDim> transform(layer, turns);
  compute_turns(turns, layer, position);
  __syncthreads();
  await_predecessor(stamp);

  const int heads = layer.shape.heads, kv_heads = layer.shape.kv_heads, vectors = heads + 2 * kv_heads;
  const auto source = [&](int i) { return i < heads ? at.query(index, i) : at.fresh(kKeys, index, i - heads); };
  HeadVector<kDim> next;
  if (warp < vectors) next.load(source(warp));
  for (int i = warp; i < vectors; i += kPrepareWarps) {
    HeadVector<kDim> head = next;
    if (i + kPrepareWarps < vectors) next.load(source(i + kPrepareWarps));
    if (i < heads) {
      transform.query(head, exchange[warp]);
      head.store(layer.queries + at.head_offset(index, i));
    } else {
      const CachePart part = i < heads + kv_heads ? kKeys : kValues;
      if (part == kKeys) transform.key(head, exchange[warp]);
      head.cache(layer, part, at.cached(part, row.slot, position, (i - heads) % kv_heads));
    }
  }
}

template <int kDim, bool kWgmma>
class PrefillBlock {
 public:
  static constexpr int kRows = query_tile_rows(kWgmma);
  static constexpr int kWarps = kRows / 16;
  static constexpr int kLoaders = 128;
  static constexpr int kThreads = 32 * kWarps + kLoaders;
  static constexpr int kQueryBytes = kRows * kDim * 2;
  static constexpr int kPageBytes = kPageTokens * kDim * 2;
  static constexpr int kMaxStages = 8;
  static constexpr int kFixedBytes = kQueryBytes + Ring::kBarrierBytes * kMaxStages;

  __device__ __forceinline__ PrefillBlock(const AttentionPrefill& layer, std::byte* shared, int stages)
      : layer_(layer),
        at_{layer},
        queries_(shared_address(shared)),
        ring_(shared + kQueryBytes, stages, kPageBytes),
        tile_(load_struct(layer.step.query_tiles + blockIdx.y)) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    ring_.initialise(kWarps, kLoaders);
    await_predecessor(stamp);
    if (warp_index() >= kWarps) {
      if constexpr (kWgmma) give_registers();
      load();
    } else {
      if constexpr (kWgmma) take_registers();
      attend();
    }
  }

 private:
  using Core = std::conditional_t<kWgmma, GroupCore, WarpCore>;
  static constexpr int kPanels = kDim / 64;
  static constexpr int kKeyPanelBytes = kPageTokens * kPanelRowBytes;

  __device__ __forceinline__ int end() const { return tile_.position + tile_.rows; }

  // Rows past the end are zeroed, since a weight of zero would not cancel a NaN that a page's last owner left.
  __device__ __forceinline__ void load() {
    const int first_row = threadIdx.x % kLoaders / 8, piece = threadIdx.x % 8;
    const auto copy_rows = [&](uint32_t target, int rows, const Bf16* source, int stride, int live_rows) {
#pragma unroll
      for (int round = 0; round < rows / 16; ++round) {
        const int row = first_row + 16 * round;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          copy_async(target + panel * rows * kPanelRowBytes + panel_offset(first_row, piece) + round * 2048,
                     source + (row < live_rows ? row : 0) * stride + 64 * panel + 8 * piece, row < live_rows);
        }
      }
    };
    copy_rows(queries_, kRows, layer_.queries + at_.head_offset(tile_.first_row, blockIdx.x), layer_.shape.heads * kDim,
              tile_.rows);
    if (layer_.fp8_cache) await_all_copies();

    const int kv_head = blockIdx.x / (layer_.shape.heads / layer_.shape.kv_heads);
    for (int unit = 0; unit / 2 * kPageTokens < end(); ++unit) {
      const int key = unit / 2 * kPageTokens;
      const std::byte* source = at_.cached(static_cast<CachePart>(unit % 2), tile_.slot, key, kv_head);
      ring_.await_free();
      if (layer_.fp8_cache) {
        widen_rows(source, end() - key, first_row, piece);
        ring_.full().arrive();
      } else {
        copy_rows(ring_.data(), kPageTokens, reinterpret_cast<const Bf16*>(source), kDim, end() - key);
        ring_.full().arrive_after_copies();
      }
      ring_.advance();
    }
    await_all_copies();
  }

  __device__ __forceinline__ void widen_rows(const std::byte* source, int live_rows, int first_row, int piece) const {
    uint2 codes[4 * kPanels];
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      const int row = first_row + i % 4 * 16;
      codes[i] =
          row < live_rows ? __ldcg(reinterpret_cast<const uint2*>(source + row * kDim + i / 4 * 64) + piece) : uint2{};
    }
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      const uint32_t target = ring_.data() + i / 4 * kKeyPanelBytes + panel_offset(first_row + i % 4 * 16, piece);
      *at_shared<uint4>(target) = widen_fp8(codes[i]);
    }
  }

  // Runs `products` on the ring's next page, and frees it.
  template <typename Products>
  __device__ __forceinline__ void with_page(Products products) {
    ring_.await_full();
    Core::see_shared_writes();
    Core::begin();
    products(ring_.data());
    Core::commit();
    Core::template await<0>();
    ring_.free().arrive_as_warp();
    ring_.advance();
  }

  __device__ __forceinline__ void attend() {
    const int warp = warp_index(), t = lane_index() % 4;
    const int row = 16 * warp + lane_index() / 4;  // and row + 8
    const uint32_t queries = queries_ + warp / 4 * 64 * kPanelRowBytes;
    const float factor = score_factor(layer_);
    float sums[kDim / 8][4] = {}, largest[2] = {kLowestScore, kLowestScore}, total[2] = {};

    for (int key = 0; key < end(); key += kPageTokens) {
      float scores[8][4] = {};
      Core::settle(scores);
      with_page([&](uint32_t keys) {
#pragma unroll
        for (int step = 0; step < kDim / 16; ++step) {
          Core::multiply_panels(scores, queries + step / 4 * kRows * kPanelRowBytes, keys + step / 4 * kKeyPanelBytes,
                                step % 4);
        }
      });
      Core::settle(scores);

      if (key + kPageTokens > tile_.position + 16 * warp) {
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          if (key + i / 4 * 8 + 2 * t + i % 2 > tile_.position + row + i / 2 % 2 * 8) scores[i / 4][i % 4] = -INFINITY;
        }
      }
      float correction[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float next = -INFINITY;
#pragma unroll
        for (int n = 0; n < 8; ++n) next = fmaxf(next, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
        next = fmaxf(largest[half], lanes_max<1, 4>(next) * factor);
        correction[half] = fast_exp2(largest[half] - next);
        largest[half] = next;
        total[half] *= correction[half];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          float& score = scores[i / 2][2 * half + i % 2];
          score = fast_exp2(fmaf(score, factor, -next));
          total[half] += score;
        }
      }
      if (__any_sync(kAllLanes, correction[0] != 1 || correction[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kDim / 2; ++i) sums[i / 4][i % 4] *= correction[i / 2 % 2];
      }

      Fragment weights[4];
#pragma unroll
      for (int step = 0; step < 4; ++step) to_fragment(weights[step], scores[2 * step], scores[2 * step + 1]);
      Core::settle(sums);
      with_page([&](uint32_t values) {
#pragma unroll
        for (int i = 0; i < 4 * kPanels; ++i) {
          Core::multiply_rows(sums + i % kPanels * 8, weights[i / kPanels], values + i % kPanels * kKeyPanelBytes,
                              i / kPanels);
        }
      });
      Core::settle(sums);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = value_factor(layer_) / lanes_sum<1, 4>(total[half]);
      if (row + 8 * half >= tile_.rows) continue;
      const int index = tile_.first_row + row + 8 * half;
      uint32_t gates[kDim / 8];
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n)
        gates[n] = layer_.shape.gated ? load_pair(at_.gate(index, blockIdx.x) + 8 * n + 2 * t) : 0;
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        float2 gate = unpack_bf16(gates[n]);
        gate = layer_.shape.gated ? float2{sigmoid(gate.x) * scale, sigmoid(gate.y) * scale} : float2{scale, scale};
        store_pair(layer_.output + at_.head_offset(index, blockIdx.x) + 8 * n + 2 * t, sums[n][2 * half] * gate.x,
                   sums[n][2 * half + 1] * gate.y);
      }
    }
  }

  const AttentionPrefill& layer_;
  AttentionAddresses<kDim> at_;
  uint32_t queries_;
  Ring ring_;
  RowSpan tile_;
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    attention_prefill_kernel(const __grid_constant__ AttentionPrefill layer, int stages, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  Block(layer, shared, stages).run(stamp);
}

}  // namespace

void launch(const AttentionPrepare& layer, const Queue& queue) {
  dispatch_head_dim(layer, [&](auto dim) {
    enqueue<attention_prepare_kernel<dim.value>>(
        queue, {dim3(queue.counts.rows - queue.counts.decode_rows), 32 * kPrepareWarps}, layer);
  });
}

void launch(const AttentionPrefill& layer, const Queue& queue) {
  dispatch_head_dim(layer, [&](auto dim) {
    dispatch<false, true>(layer.wgmma, [&](auto wgmma) {
      using Block = PrefillBlock<dim.value, wgmma.value>;
      const int stages = std::min((layer.shared_bytes - Block::kFixedBytes) / Block::kPageBytes, Block::kMaxStages);
      const Grid grid{dim3(layer.shape.heads, queue.counts.query_tiles), Block::kThreads,
                      Block::kFixedBytes + stages * Block::kPageBytes};
      enqueue<attention_prefill_kernel<Block>>(queue, grid, layer, stages);
    });
  });
}

}  // namespace sluice::cuda
