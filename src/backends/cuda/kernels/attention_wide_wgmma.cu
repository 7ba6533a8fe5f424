#include "backends/cuda/kernels/attention_wide.cuh"

// The `wgmma` kernel. The sums of 64 queries take the registers of two warpgroups, so each has half of the columns. The
// first also scores the keys, and hands its weights to the second, whose products then hide its softmax.
namespace sluice::cuda {
namespace {

constexpr int kTile = wide_queries(true);
constexpr int kStages = 2;
constexpr int kGroupThreads = 128;

// From each thread of the first warpgroup to its like in the second.
struct Handover {
  uint4 weights[4][kGroupThreads];
  float2 factors[kGroupThreads];  // the corrections, and at last the totals
};

template <bool kLatent>
class WgmmaBlock : public WideBlock<kLatent, kTile> {
 public:
  using Base = WideBlock<kLatent, kTile>;
  using Base::kPanels, Base::kPanelBytes, Base::kStageBytes, Base::ring_;

  struct Shared {
    std::byte queries[kStageBytes];
    std::byte stages[kStages][kStageBytes];
    std::byte barriers[kStages][Ring::kBarrierBytes];
    Handover handover;
    std::byte handover_barriers[Ring::kBarrierBytes];
  };

  // `handover` has been prepared.
  __device__ __forceinline__ WgmmaBlock(const AttentionWide& layer, Shared& shared, const Ring& handover)
      : Base(layer, Ring(shared.stages, kStages, kStageBytes)), shared_(shared), handover_(handover) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    if (warp_index() >= Base::kWarps) {
      give_registers();
      this->load(stamp);
    } else {
      take_registers();
      if (warp_index() < 4) {
        this->for_each_span(stamp, [&](const WideSpan& span) { lead(span); });
      } else {
        this->for_each_span(stamp, [&](const WideSpan& span) { follow(span); });
      }
    }
  }

 private:
  using Sums = float[kWideDim / 2 / 8][4];

  static __device__ __forceinline__ int thread() { return threadIdx.x % kGroupThreads; }
  static __device__ __forceinline__ int warp_queries() { return thread() / 32 * 16; }  // the first of them

  __device__ __forceinline__ void load_queries(const WideSpan& span) const {
    synchronise_first<kGroupThreads>();
#pragma unroll 1
    for (int row = thread() / 8; row < kTile; row += 16) {
      const Bf16* source = this->address(span, this->query(span, row)) + thread() % 8 * 8;
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        copy_async(shared_address(shared_.queries) + i * kPanelBytes + panel_offset(row, thread() % 8),
                   source + 64 * i);
    }
    await_all_copies();
    GroupCore::see_shared_writes();
    synchronise_first<kGroupThreads>();
  }

  __device__ __forceinline__ void score(typename Base::Scores& scores) {
    ring_.await_full();
    GroupCore::see_shared_writes();
    GroupCore::begin();
#pragma unroll
    for (int step = 0; step < 4 * kPanels; ++step) {
      const int panel = step / 4 * kPanelBytes;
      GroupCore::multiply_panels(scores, shared_address(shared_.queries) + panel, ring_.data() + panel, step % 4,
                                 step > 0);
    }
    GroupCore::commit();
    GroupCore::await<0>();
    GroupCore::settle(scores);
    if (!kLatent) this->release_stage();
  }

  __device__ __forceinline__ void add_values(Sums& sums, Fragment (&weights)[4], const RowSoftmax& softmax, int half) {
    if (softmax.corrects()) softmax.correct(sums);
    ring_.await_full();
    GroupCore::see_shared_writes();
    GroupCore::settle(weights), GroupCore::settle(sums);
    GroupCore::begin();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      GroupCore::multiply_rows<kWideDim / 2 / 8>(sums, weights[step], ring_.data() + 4 * half * kPanelBytes, step);
    GroupCore::commit();
    GroupCore::await<0>();
    GroupCore::settle(sums);
    this->release_stage();
  }

  // The caller has waited until the handover is free.
  __device__ __forceinline__ void hand_over(const float (&factors)[2]) {
    shared_.handover.factors[thread()] = {factors[0], factors[1]};
    handover_.full().arrive();
    handover_.advance();
  }

  __device__ __forceinline__ void take_over(float (&factors)[2]) {
    const float2 pair = shared_.handover.factors[thread()];
    factors[0] = pair.x, factors[1] = pair.y;
    handover_.free().arrive();
    handover_.advance();
  }

  __device__ __forceinline__ void lead(const WideSpan& span) {
    load_queries(span);
    const int first = warp_queries() + lane_index() / 4;
    const int rows[2]{this->query(span, first).row, this->query(span, first + 8).row};
    Sums sums = {};
    RowSoftmax softmax;
#pragma unroll 1
    for (int key = span.begin; key < span.end; key += kTile) {
      typename Base::Scores scores;
      score(scores);
      this->weigh(scores, softmax, span, rows, key);
      Fragment weights[4];
      handover_.await_free();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        to_fragment(weights[step], scores[2 * step], scores[2 * step + 1]);
        shared_.handover.weights[step][thread()] = {weights[step][0], weights[step][1], weights[step][2],
                                                    weights[step][3]};
      }
      hand_over(softmax.correction);
      add_values(sums, weights, softmax, 0);
    }
    handover_.await_free();
    hand_over(softmax.total);
    this->store(span, warp_queries(), 0, sums, softmax);
  }

  __device__ __forceinline__ void follow(const WideSpan& span) {
    Sums sums = {};
    RowSoftmax softmax;
#pragma unroll 1
    for (int key = span.begin; key < span.end; key += kTile) {
      if (!kLatent) ring_.await_full(), this->release_stage();
      Fragment weights[4];
      handover_.await_full();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint4 words = shared_.handover.weights[step][thread()];
        weights[step][0] = words.x, weights[step][1] = words.y, weights[step][2] = words.z, weights[step][3] = words.w;
      }
      take_over(softmax.correction);
      add_values(sums, weights, softmax, 1);
    }
    handover_.await_full();
    take_over(softmax.total);
    this->store(span, warp_queries(), kWideDim / 2, sums, softmax);
  }

  Shared& shared_;
  Ring handover_;
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    wide_wgmma_kernel(const __grid_constant__ AttentionWide layer, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(memory);
  const Ring handover(&shared.handover, 1, sizeof(Handover));
  handover.prepare(kGroupThreads, kGroupThreads);
  Block(layer, shared, handover).run(stamp);
}

}  // namespace

void launch_wide_wgmma(const AttentionWide& layer, const Queue& queue) {
  dispatch<false, true>(layer.latent, [&](auto latent) {
    using Block = WgmmaBlock<latent.value>;
    enqueue<wide_wgmma_kernel<Block>>(
        queue, {Block::blocks(layer, queue), Block::kThreads, sizeof(typename Block::Shared)}, layer);
  });
}

}  // namespace sluice::cuda
