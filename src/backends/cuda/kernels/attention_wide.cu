#include "backends/cuda/kernels/attention_wide.cuh"

// The `mma` kernel. Two teams of four warps each have 16 queries: a warp holds a quarter of their dimensions, and of
// their sums.
namespace sluice::cuda {
namespace {

constexpr int kMaxStages = 5;

// Through which a team adds up its warps' scores. Each warp adds one tile of eight keys.
struct ScoreExchange {
  float4 parts[4][4][32];  // [tile][warp][lane]
  float4 sums[4][32];
};

constexpr int kBarrierBytes = kMaxStages * Ring::kBarrierBytes;
constexpr int kFixedBytes = kBarrierBytes + 2 * sizeof(ScoreExchange);

template <bool kLatent>
class MmaBlock : public WideBlock<kLatent, wide_queries(false)> {
 public:
  using Base = WideBlock<kLatent, wide_queries(false)>;
  using Base::kKeyDim, Base::kPanelBytes, Base::kStageBytes, Base::ring_;

  __device__ __forceinline__ MmaBlock(const AttentionWide& layer, std::byte* shared, int stages)
      : Base(layer, Ring(shared, stages, kStageBytes)),
        team_(warp_index() / 4),
        quarter_(warp_index() % 4),
        exchange_(reinterpret_cast<ScoreExchange*>(shared + stages * kStageBytes + kBarrierBytes) + team_) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    if (warp_index() >= Base::kWarps) return this->load(stamp);
    this->for_each_span(stamp, [&](const WideSpan& span) { attend(span); });
  }

 private:
  static constexpr int kSteps = kKeyDim / 4 / 16;

  __device__ __forceinline__ void synchronise_team() const {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + team_) : "memory");
  }

  __device__ __forceinline__ void add_quarters(float (&scores)[4][4]) const {
    const int lane = lane_index();
#pragma unroll
    for (int n = 0; n < 4; ++n)
      exchange_->parts[n][quarter_][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    synchronise_team();
    float4 sum = exchange_->parts[quarter_][0][lane];
#pragma unroll
    for (int other = 1; other < 4; ++other) accumulate(sum, 1, exchange_->parts[quarter_][other][lane]);
    exchange_->sums[quarter_][lane] = sum;
    synchronise_team();
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float4 four = exchange_->sums[n][lane];
      scores[n][0] = four.x, scores[n][1] = four.y, scores[n][2] = four.z, scores[n][3] = four.w;
    }
  }

  __device__ __forceinline__ void attend(const WideSpan& span) {
    Fragment queries[kSteps];
    int rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto own = this->query(span, 16 * team_ + lane_index() / 4 + 8 * half);
      const Bf16* source = this->address(span, own) + quarter_ * (kKeyDim / 4) + lane_index() % 4 * 2;
      rows[half] = own.row;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) queries[i / 2][i % 2 * 2 + half] = load_pair(source + 8 * i);
    }

    float sums[16][4] = {};
    RowSoftmax softmax;
#pragma unroll 1
    for (int key = span.begin; key < span.end; key += wide_queries(false)) {
      float scores[4][4] = {};
      ring_.await_full();
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const int step = quarter_ * kSteps + i;
        WarpCore::multiply<4>(scores, queries[i], ring_.data() + step / 4 * kPanelBytes, step % 4);
      }
      if (!kLatent) this->release_stage();
      add_quarters(scores);
      this->weigh(scores, softmax, span, rows, key);
      if (softmax.corrects()) softmax.correct(sums);

      if (!kLatent) ring_.await_full();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        Fragment weights;
        to_fragment(weights, scores[2 * step], scores[2 * step + 1]);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          WarpCore::multiply_rows<8>(sums + 8 * i, weights, ring_.data() + (2 * quarter_ + i) * kPanelBytes, step);
      }
      this->release_stage();
    }
    this->store(span, 16 * team_, quarter_ * (kWideDim / 4), sums, softmax);
  }

  int team_, quarter_;
  ScoreExchange* exchange_;
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    wide_mma_kernel(const __grid_constant__ AttentionWide layer, int stages, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  Block(layer, shared, stages).run(stamp);
}

}  // namespace

void launch(const AttentionWide& layer, const Queue& queue) {
  if (layer.wgmma) return launch_wide_wgmma(layer, queue);
  dispatch<false, true>(layer.latent, [&](auto latent) {
    using Block = MmaBlock<latent.value>;
    const int stages = std::min((layer.shared_bytes - kFixedBytes) / Block::kStageBytes, kMaxStages);
    const Grid grid{Block::blocks(layer, queue), Block::kThreads, kFixedBytes + stages * Block::kStageBytes};
    enqueue<wide_mma_kernel<Block>>(queue, grid, layer, stages);
  });
}

}  // namespace sluice::cuda
