#include "backends/cuda/kernels/attention.cuh"

// Attention for prompt chunks, after FlashAttention-3 (Shah et al., arXiv 2407.08608). A block takes one tile of
// one head's queries. One warpgroup copies pages of keys and values; the others each take 64 queries, and drift apart
// so that one's softmax hides behind the other's products.
namespace sluice::cuda {
namespace {

// Here kPlain also means that the mask is the causal one, and that there are no sinks.
template <int kDim, bool kWgmma, bool kPlain>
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
  static constexpr int kKeyPanelBytes = kPageTokens * kPanelRowBytes, kQueryPanelBytes = kRows * kPanelRowBytes;

  // Of the keys.
  __device__ __forceinline__ int begin() const {
    return kPlain ? 0 : first_visible(layer_, tile_.position) / kPageTokens * kPageTokens;
  }
  __device__ __forceinline__ int end() const {
    return tile_.position + tile_.rows + (kPlain || layer_.causal ? 0 : tile_.after);
  }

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
    copy_rows(queries_, kRows, layer_.queries + at_.padded_offset(tile_.first_row, blockIdx.x),
              layer_.shape.heads * kDim, tile_.rows);
    if (layer_.fp8_cache) await_all_copies();

    const int kv_head = blockIdx.x / (layer_.shape.heads / layer_.shape.kv_heads);
    // Keys run one page ahead of values.
    const int units = 2 * ceil_div(end() - begin(), kPageTokens);
    for (int unit = 0; unit < units; ++unit) {
      const bool values = unit == units - 1 || (unit > 0 && unit % 2 == 0);
      const int key = begin() + (values ? (unit - 1) / 2 : (unit + 1) / 2) * kPageTokens;
      const std::byte* source = at_.cached(values ? kValues : kKeys, tile_.slot, key, kv_head);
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
    if (const int row = threadIdx.x % kLoaders; layer_.shape.gated && row < tile_.rows) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        prefetch_line(at_.gate(tile_.first_row + row, blockIdx.x) + 64 * panel);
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

  using Scores = float[8][4];
  using Sums = float[kDim / 8][4];

  struct Page {
    uint32_t data;
    Barrier free;
  };

  __device__ __forceinline__ Page take_page() {
    ring_.await_full();
    const Page page{ring_.data(), ring_.free()};
    ring_.advance();
    return page;
  }

  __device__ __forceinline__ void start_scores(Scores& scores, uint32_t keys) const {
    const uint32_t queries = queries_ + warp_index() / 4 * 64 * kPanelRowBytes;
    Core::begin();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      Core::multiply_panels(scores, queries + step / 4 * kQueryPanelBytes, keys + step / 4 * kKeyPanelBytes, step % 4,
                            step > 0);
    }
    Core::commit();
  }

  static __device__ __forceinline__ void start_sums(Sums& sums, const Fragment (&weights)[4], uint32_t values) {
    Core::begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) Core::template multiply_rows<kDim / 8>(sums, weights[step], values, step);
    Core::commit();
  }

  // Turns the scores of the keys from `key` on into weights.
  __device__ __forceinline__ void weigh(Scores& scores, RowSoftmax& softmax, int key, float factor) const {
    if (!kPlain) factor = cap_scores(layer_, scores);
    const int first = tile_.position + 16 * warp_index(), own_key = key + lane_index() % 4 * 2;
    const bool causal = kPlain || layer_.causal;
    if (key + kPageTokens > (causal ? first : end()) || (!kPlain && key < first_visible(layer_, first + 15))) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int position = first + lane_index() / 4 + 8 * half;
        hide_scores(scores, half, kPlain ? 0 : first_visible(layer_, position) - own_key,
                    (causal ? position : end() - 1) - own_key);
      }
    }
    softmax.weigh(scores, factor);
  }

  // A page's softmax hides behind the product with the values of the page before.
  __device__ __forceinline__ void attend() {
    const float factor = score_factor(layer_);
    Sums sums = {};
    Scores scores;
    RowSoftmax softmax;
    Fragment weights[4];
    const auto keep_weights = [&] {
#pragma unroll
      for (int step = 0; step < 4; ++step) to_fragment(weights[step], scores[2 * step], scores[2 * step + 1]);
      Core::settle(weights), Core::settle(sums);
    };

    const Page first = take_page();
    Core::see_shared_writes();
    start_scores(scores, first.data);
    Core::template await<0>();
    Core::settle(scores);
    first.free.arrive_as_warp();
    weigh(scores, softmax, begin(), factor);
    keep_weights();

    const int last_key = uniform(end());
#pragma unroll 1
    for (int key = (kPlain ? 0 : uniform(begin())) + kPageTokens; key < last_key; key += kPageTokens) {
      const Page keys = take_page(), values = take_page();
      Core::see_shared_writes();
      start_scores(scores, keys.data);
      start_sums(sums, weights, values.data);
      Core::template await<1>();
      Core::settle(scores);
      keys.free.arrive_as_warp();
      weigh(scores, softmax, key, factor);
      Core::settle(scores);
      if (softmax.corrects()) {
        Core::template await<0>();
        Core::settle(sums);
        softmax.correct(sums);
      }
      Core::template await<0>();
      Core::settle(sums);
      values.free.arrive_as_warp();
      keep_weights();
    }

    const Page last = take_page();
    Core::see_shared_writes();
    start_sums(sums, weights, last.data);
    Core::template await<0>();
    Core::settle(sums);
    store(sums, softmax);
  }

  // The results pass through the place of the warp's queries, so that gates and outputs move in whole lines.
  __device__ __forceinline__ void store(const float (&sums)[kDim / 8][4], const RowSoftmax& softmax) const {
    const int first = 16 * warp_index(), lane = lane_index();
    const auto place = [&](int row, int piece) {
      return queries_ + piece / 8 * kQueryPanelBytes + first * kPanelRowBytes + panel_offset(row, piece % 8);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = kPlain ? 0 : sink_weight(layer_, blockIdx.x, softmax.largest[half]);
      const float scale = value_factor(layer_) / (lanes_sum<1, 4>(softmax.total[half]) + sink);
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        *at_shared<uint32_t>(place(lane / 4 + 8 * half, n) + lane % 4 * 4) =
            pack_bf16(sums[n][2 * half] * scale, sums[n][2 * half + 1] * scale);
      }
    }
    __syncwarp();

    constexpr int kPieces = kDim / 8, kRoundRows = 32 / kPieces, kRounds = 16 / kRoundRows;
    const int own_row = lane / kPieces, piece = lane % kPieces;
    const int rows = kPlain || 8 * piece < at_.dim() ? tile_.rows - first - own_row : 0;
    const int index = tile_.first_row + first + own_row;
    uint4 gates[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const bool wanted = layer_.shape.gated && i * kRoundRows < rows;
      gates[i] = wanted ? __ldcg(reinterpret_cast<const uint4*>(at_.gate(index + i * kRoundRows, blockIdx.x)) + piece)
                        : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      uint4 x = *at_shared<uint4>(place(own_row + i * kRoundRows, piece));
      const auto gated = [](uint32_t values, uint32_t gates) {
        const float2 value = unpack_bf16(values), gate = unpack_bf16(gates);
        return pack_bf16(value.x * sigmoid(gate.x), value.y * sigmoid(gate.y));
      };
      if (layer_.shape.gated)
        x = {gated(x.x, gates[i].x), gated(x.y, gates[i].y), gated(x.z, gates[i].z), gated(x.w, gates[i].w)};
      if (i * kRoundRows < rows) reinterpret_cast<uint4*>(at_.output(index + i * kRoundRows, blockIdx.x))[piece] = x;
    }
  }

  const AttentionPrefill& layer_;
  AttentionAddresses<kDim, kPlain> at_;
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

void launch(const AttentionPrefill& layer, const Queue& queue) {
  const bool plain = layer.plain() && layer.causal && layer.window == 0 && layer.first_key == 0 && !layer.sinks;
  dispatch_head_dim(layer, [&](auto dim) {
    dispatch<false, true>(layer.wgmma, [&](auto wgmma) {
      dispatch<false, true>(plain, [&](auto plain) {
        using Block = PrefillBlock<dim.value, wgmma.value, plain.value>;
        const int stages = std::min((layer.shared_bytes - Block::kFixedBytes) / Block::kPageBytes, Block::kMaxStages);
        const Grid grid{dim3(layer.shape.heads, queue.counts.query_tiles), Block::kThreads,
                        Block::kFixedBytes + stages * Block::kPageBytes};
        enqueue<attention_prefill_kernel<Block>>(queue, grid, layer, stages);
      });
    });
  });
}

}  // namespace sluice::cuda
