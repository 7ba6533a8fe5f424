#include "backends/cuda/kernels/attention_pages.cuh"

// Attention for prompt chunks, after FlashAttention-3 (Shah et al., arXiv 2407.08608). A block takes one tile of
// one head's queries. One warpgroup loads keys and values; the others each take 64 queries, and drift apart so that
// one's softmax hides behind the other's products.
namespace sluice::cuda {
namespace {

// Here kPlain also means that the mask is the causal one, and that there are no sinks.
template <int kDim, bool kWgmma, bool kPlain>
class PrefillBlock {
 public:
  // Narrow heads leave registers for the queries and for two pages of scores, which spares shared memory half its
  // reads.
  static constexpr bool kRoomy = kWgmma && kDim <= 128;
  using Loader = PageLoader<kDim, kRoomy ? 2 : 1, kWgmma>;
  static constexpr int kRows = query_tile_rows(kWgmma);
  static constexpr int kWarps = kRows / 16;
  static constexpr int kThreads = 32 * kWarps + Loader::kThreads;
  static constexpr int kQueryBytes = kRows * kDim * 2;
  static constexpr int kMaxStages = 8;
  static constexpr int kFixedBytes = kQueryBytes + Ring::kBarrierBytes * kMaxStages;

  __device__ __forceinline__ PrefillBlock(const AttentionPrefill& layer, std::byte* shared, int stages, int tiles)
      : layer_(layer),
        at_{layer},
        queries_(shared_address(shared)),
        ring_(shared + kQueryBytes, stages, Loader::kStageBytes) {
    // Causal tiles differ in length, and the longest start first. Otherwise one KV head follows another, so that its
    // cache stays in L2.
    const bool causal = kPlain || layer.causal;
    const int group = layer.shape.heads / layer.shape.kv_heads, together = causal ? layer.shape.heads : group;
    tile_ = load_struct(layer.step.query_tiles + blockIdx.x / together % tiles);
    head_ = blockIdx.x / (together * tiles) * together + blockIdx.x % together;
    span_ = {tile_.slot, head_ / group, kPlain ? 0 : first_visible(layer, tile_.position) / kPageTokens * kPageTokens,
             tile_.position + tile_.rows + (causal ? 0 : tile_.after)};
  }

  __device__ __forceinline__ void run(const CUtensorMap& map, uint64_t* stamp) {
    ring_.initialise(kWgmma ? kWarps : 32 * kWarps, Loader::maps(layer_) ? 1 : Loader::kThreads);
    await_predecessor(stamp);
    if (warp_index() >= kWarps) {
      if constexpr (kWgmma) give_registers();
      Loader(layer_, map, span_).run(ring_);
    } else {
      if constexpr (kWgmma) take_registers();
      load_queries();
      attend();
    }
  }

 private:
  using Core = std::conditional_t<kWgmma, GroupCore, WarpCore>;
  static constexpr int kStageKeys = Loader::kStageKeys;
  static constexpr int kQueryPanelBytes = kRows * kPanelRowBytes;
  // A warp moves its 16 rows in rounds, each lane a piece of 8 columns.
  static constexpr int kPieces = kDim / 8, kRoundRows = 32 / kPieces, kRounds = 16 / kRoundRows;

  // Of one of the warp's queries.
  __device__ __forceinline__ uint32_t place(int row, int piece) const {
    return queries_ + piece / 8 * kQueryPanelBytes + 16 * warp_index() * kPanelRowBytes + panel_offset(row, piece % 8);
  }

  __device__ __forceinline__ void load_queries() {
    const int piece = lane_index() % kPieces;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int own_row = lane_index() / kPieces + i * kRoundRows, row = 16 * warp_index() + own_row;
      const int index = tile_.first_row + (row < tile_.rows ? row : 0);
      copy_async(place(own_row, piece), layer_.queries + at_.padded_offset(index, head_) + 8 * piece, row < tile_.rows);
      if (layer_.shape.gated && piece % 8 == 0) prefetch_line(at_.gate(index, head_) + 8 * piece);
    }
    await_all_copies();
    Core::see_shared_writes();
    synchronise_first<32 * kWarps>();
    if constexpr (kRoomy) {
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step)
        load_fragment(held_queries_[step], queries_ + step / 4 * kQueryPanelBytes, 16 * warp_index(), step % 4);
    }
  }

  using Scores = float[kStageKeys / 8][4];
  using Weights = Fragment[kStageKeys / 16];
  using Sums = float[kDim / 8][4];

  struct Stage {
    uint32_t data;
    Barrier free;
  };

  __device__ __forceinline__ Stage take_stage() {
    ring_.await_full();
    if (layer_.fp8_cache) Core::see_shared_writes();
    const Stage stage{ring_.data(), ring_.free()};
    ring_.advance();
    return stage;
  }

  // Racecheck follows only a thread's own arrival, and sees the reads of `mma`.
  static __device__ __forceinline__ void release(const Stage& stage) {
    kWgmma ? stage.free.arrive_as_warp() : stage.free.arrive();
  }

  __device__ __forceinline__ void start_scores(Scores& scores, uint32_t keys) const {
    const uint32_t queries = queries_ + warp_index() / 4 * 64 * kPanelRowBytes;
    Core::begin();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const uint32_t panel = keys + Loader::offset(kKeys, 0, step / 4);
      if constexpr (kRoomy) {
        Core::template multiply<kStageKeys / 8>(scores, held_queries_[step], panel, step % 4, step > 0);
      } else {
        Core::multiply_panels(scores, queries + step / 4 * kQueryPanelBytes, panel, step % 4, step > 0);
      }
    }
    Core::commit();
  }

  static __device__ __forceinline__ void start_sums(Sums& sums, const Weights& weights, uint32_t values) {
    Core::begin();
#pragma unroll
    for (int step = 0; step < kStageKeys / 16; ++step)
      Core::template multiply_rows<kDim / 8>(sums, weights[step], values + Loader::offset(kValues, step / 4, 0),
                                             step % 4);
    Core::commit();
  }

  // Turns the scores of the keys from `key` on into weights.
  __device__ __forceinline__ void weigh(Scores& scores, RowSoftmax& softmax, int key, float factor) const {
    if (!kPlain) factor = cap_scores(layer_, scores);
    const int first = tile_.position + 16 * warp_index(), own_key = key + lane_index() % 4 * 2;
    const bool causal = kPlain || layer_.causal;
    if (key + kStageKeys > (causal ? first : span_.end) || (!kPlain && key < first_visible(layer_, first + 15))) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int position = first + lane_index() / 4 + 8 * half;
        hide_scores(scores, half, kPlain ? 0 : first_visible(layer_, position) - own_key,
                    (causal ? position : span_.end - 1) - own_key);
      }
    }
    softmax.weigh(scores, factor);
  }

  // A stage's softmax hides behind the product with the values of the stage before.
  __device__ __forceinline__ void attend() {
    const float factor = score_factor(layer_);
    Sums sums = {};
    Scores scores;
    RowSoftmax softmax;
    Weights weights;
    const auto keep_weights = [&] {
#pragma unroll
      for (int step = 0; step < kStageKeys / 16; ++step)
        to_fragment(weights[step], scores[2 * step], scores[2 * step + 1]);
      Core::settle(weights), Core::settle(sums);
    };

    const Stage first = take_stage();
    start_scores(scores, first.data);
    Core::template await<0>();
    Core::settle(scores);
    release(first);
    weigh(scores, softmax, span_.begin, factor);
    keep_weights();

    const int last_key = uniform(span_.end);
#pragma unroll 1
    for (int key = (kPlain ? 0 : uniform(span_.begin)) + kStageKeys; key < last_key; key += kStageKeys) {
      const Stage keys = take_stage(), values = take_stage();
      start_scores(scores, keys.data);
      start_sums(sums, weights, values.data);
      Core::template await<1>();
      Core::settle(scores);
      release(keys);
      weigh(scores, softmax, key, factor);
      Core::settle(scores);
      if (softmax.corrects()) {
        Core::template await<0>();
        Core::settle(sums);
        softmax.correct(sums);
      }
      Core::template await<0>();
      Core::settle(sums);
      release(values);
      keep_weights();
    }

    const Stage last = take_stage();
    start_sums(sums, weights, last.data);
    Core::template await<0>();
    Core::settle(sums);
    store(sums, softmax);
  }

  // The results pass through the place of the warp's queries, so that gates and outputs move in whole lines.
  __device__ __forceinline__ void store(const float (&sums)[kDim / 8][4], const RowSoftmax& softmax) const {
    const int first = 16 * warp_index(), lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = kPlain ? 0 : sink_weight(layer_, head_, softmax.largest[half]);
      const float scale = value_factor(layer_) / (lanes_sum<1, 4>(softmax.total[half]) + sink);
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        *at_shared<uint32_t>(place(lane / 4 + 8 * half, n) + lane % 4 * 4) =
            pack_bf16(sums[n][2 * half] * scale, sums[n][2 * half + 1] * scale);
      }
    }
    __syncwarp();

    const int own_row = lane / kPieces, piece = lane % kPieces;
    const int rows = kPlain || 8 * piece < at_.dim() ? tile_.rows - first - own_row : 0;
    const int index = tile_.first_row + first + own_row;
    uint4 gates[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const bool wanted = layer_.shape.gated && i * kRoundRows < rows;
      gates[i] =
          wanted ? __ldcg(reinterpret_cast<const uint4*>(at_.gate(index + i * kRoundRows, head_)) + piece) : uint4{};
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
      if (i * kRoundRows < rows) reinterpret_cast<uint4*>(at_.output(index + i * kRoundRows, head_))[piece] = x;
    }
  }

  const AttentionPrefill& layer_;
  AttentionAddresses<kDim, kPlain> at_;
  uint32_t queries_;
  Ring ring_;
  RowSpan tile_;
  int head_;
  KeySpan span_;
  Fragment held_queries_[kDim / 16];
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    attention_prefill_kernel(const __grid_constant__ AttentionPrefill layer, const __grid_constant__ CUtensorMap map,
                             int stages, int tiles, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  Block(layer, shared, stages, tiles).run(map, stamp);
}

}  // namespace

void launch(const AttentionPrefill& layer, const Queue& queue) {
  const bool plain = layer.plain() && layer.causal && layer.window == 0 && layer.first_key == 0 && !layer.sinks;
  dispatch_head_dim(layer, [&](auto dim) {
    dispatch<false, true>(layer.wgmma, [&](auto wgmma) {
      dispatch<false, true>(plain, [&](auto plain) {
        using Block = PrefillBlock<dim.value, wgmma.value, plain.value>;
        constexpr int kStageBytes = Block::Loader::kStageBytes;
        const bool mapped = Block::Loader::maps(layer);
        const int stages = std::min((layer.shared_bytes - Block::kFixedBytes) / kStageBytes, Block::kMaxStages);
        const int tiles = queue.counts.query_tiles;
        const Grid grid{dim3(tiles * layer.shape.heads), Block::kThreads, Block::kFixedBytes + stages * kStageBytes};
        enqueue<attention_prefill_kernel<Block>>(queue, grid, layer, mapped ? map_pages(layer) : CUtensorMap{}, stages,
                                                 tiles);
      });
    });
  });
}

}  // namespace sluice::cuda
