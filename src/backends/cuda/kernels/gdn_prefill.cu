#include <utility>

#include "backends/cuda/kernels/gdn_chunks.cuh"

// The passes of the chunked delta rule that follow `solve`.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFeeders = 256;

template <bool kPerChannel>
struct alignas(1024) ScanStage {
  ChunkKeysOf<kPerChannel> keys;
  std::byte values[kChunkPanelBytes];  // and afterwards the outputs
  ChunkMixers mixers;
};

// A block carries half of one head's state through a sequence, each warp 16 values by all keys. Everything is
// transposed, so that each product's result is the next one's A and never leaves the registers. The chain of products
// is bound by latency, so eight more warps fetch the next chunks, convolve their values and store their outputs.
template <typename Core, bool kPerChannel>
class Scan {
 public:
  using Stage = ScanStage<kPerChannel>;
  using Keys = ChunkKeysOf<kPerChannel>;

  __device__ __forceinline__ Scan(const GdnPrefill& layer, std::byte* shared, int stages)
      : layer_(layer),
        at_{layer, static_cast<int>(blockIdx.y)},
        ring_(shared, stages, sizeof(Stage)),
        sequence_(load_struct(layer.step.prefills + blockIdx.z)),
        first_chunk_(__ldcg(layer.step.first_chunks + blockIdx.z)),
        first_value_(blockIdx.x * 64 + warp_index() * 16) {
    // Every lane arrives, since racecheck follows only a thread's own arrival.
    ring_.initialise(kThreads, kBulk ? 1 : kFeeders, kFeeders);
  }

  // A thread has four channels of four rows.
  __device__ __forceinline__ void feed(int stages, uint64_t* stamp) {
    using Conv = Convolution<4, 2>;
    const int first = feeder() / 16 * 4, quad = feeder() % 16, channel = at_.channel(kValue) + blockIdx.x * 64;
    const int chunks = uniform(ceil_div(sequence_.rows, kChunkRows)), stride = layer_.shape.value_heads * kGdnDim;
    const Conv conv(layer_, channel + 4 * quad);
    Bf16* output = reinterpret_cast<Bf16*>(layer_.recurrence) + at_.of(first_row(0) + first) * kGdnDim +
                   blockIdx.x * 64 + 4 * quad;
    await_predecessor(stamp);
    typename Conv::Inputs inputs;
    conv.load(inputs, span(0), first);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks + stages; ++chunk, ring_.advance()) {
      uint2 packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float x[4];
        conv.apply(x, inputs, i);
        packed[i] = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
      }
      if (chunk + 1 < chunks) conv.load(inputs, span(chunk + 1), first);
      if (chunk + kAhead < chunks) prefetch(chunk + kAhead, channel);
      ring_.await_free();
      if (chunk < chunks) fetch(keys(chunk), mixers(chunk));

      const int done = chunk - stages, done_rows = done < 0 || layer_.wide ? 0 : rows(done);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t place =
            ring_.data() + offsetof(Stage, values) + panel_offset(first + i, quad / 2) + quad % 2 * 8;
        const uint2 outputs = std::exchange(*at_shared<uint2>(place), packed[i]);
        if (first + i < done_rows) *reinterpret_cast<uint2*>(output + i * stride) = outputs;
      }
      if (done >= 0) output += kChunkRows * stride;
      if (chunk < chunks) ring_.full(kValues).arrive();
    }
    await_all_copies();
  }

  __device__ __forceinline__ void run(uint64_t* stamp) {
    restore_state();
    await_predecessor(stamp);
    const int chunks = uniform(ceil_div(sequence_.rows, kChunkRows));
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, ring_.advance()) advance(chunk);
    for_each_state_pair([&](float& even, float& odd, int value, int key) {
      *reinterpret_cast<float2*>(stored_state() + value * kGdnDim + key) = {even, odd};
    });
  }

 private:
  enum Part { kFetched, kValues };
  static constexpr bool kBulk = std::is_same_v<Core, GroupCore>;
  static constexpr int kAhead = 3;  // chunks by which L2 is ahead of the stages

  __device__ __forceinline__ int g() const { return lane_index() / 4; }
  __device__ __forceinline__ int t() const { return lane_index() % 4; }
  __device__ __forceinline__ int feeder() const { return threadIdx.x - kThreads; }
  __device__ __forceinline__ int value(int half) const { return first_value_ + 8 * half + g(); }
  __device__ __forceinline__ int rows(int chunk) const { return min(kChunkRows, sequence_.rows - chunk * kChunkRows); }
  __device__ __forceinline__ int first_row(int chunk) const { return sequence_.first_row + chunk * kChunkRows; }

  __device__ __forceinline__ RowSpan span(int chunk) const {
    return {first_row(chunk), rows(chunk), sequence_.slot, sequence_.position + chunk * kChunkRows, chunk * kChunkRows};
  }

  __device__ __forceinline__ const Keys* keys(int chunk) const {
    const int key_heads = layer_.shape.key_heads;
    return reinterpret_cast<const Keys*>(layer_.keys) + (first_chunk_ + chunk) * key_heads +
           at_.channel(kQuery) / kGdnDim;
  }

  __device__ __forceinline__ const ChunkMixers* mixers(int chunk) const {
    return reinterpret_cast<const ChunkMixers*>(layer_.mixers) + at_.of(first_chunk_ + chunk);
  }

  // Values and keys count from the thread's first.
  template <typename Visit>
  __device__ __forceinline__ void for_each_state_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      visit(state_[i / 2][i % 2 * 2], state_[i / 2][i % 2 * 2 + 1], i % 2 * 8, i / 2 * 8);
    }
  }

  __device__ __forceinline__ float* stored_state() const {
    return at_.state(sequence_.slot) + value(0) * kGdnDim + 2 * t();
  }

  __device__ __forceinline__ void restore_state() {
    const int folded = __ldcg(&layer_.step.runs[sequence_.slot].folded);
    for_each_state_pair([&](float& even, float& odd, int value, int key) {
      const float2* stored = reinterpret_cast<const float2*>(stored_state() + value * kGdnDim + key);
      const float2 pair = folded > 0 ? __ldcg(stored) : float2{};
      even = pair.x, odd = pair.y;
    });
    for (int j = 0; j < sequence_.position - folded; ++j) {
      const float* entry = at_.log(sequence_.slot, kPerChannel) + j * gdn_log_floats(kPerChannel);
      const float *keys = entry + 2 * t(), *updates = entry + kGdnDim + value(0);
      for_each_state_pair([&](float& even, float& odd, int value, int key) {
        even = even * entry[2 * kGdnDim + (kPerChannel ? 2 * t() + key : 0)] + updates[value] * keys[key];
        odd = odd * entry[2 * kGdnDim + (kPerChannel ? 2 * t() + key + 1 : 0)] + updates[value] * keys[key + 1];
      });
    }
  }

  // The two blocks of a head share the work.
  __device__ __forceinline__ void prefetch(int chunk, int channel) const {
    constexpr int kKeyLines = sizeof(Keys) / 256, kMixerLines = sizeof(ChunkMixers) / 256;
    const int line = feeder();
    if (line < kKeyLines) {
      prefetch_line(reinterpret_cast<const std::byte*>(keys(chunk)) + 128 * (blockIdx.x * kKeyLines + line));
    } else if (line < kKeyLines + kMixerLines) {
      prefetch_line(reinterpret_cast<const std::byte*>(mixers(chunk)) +
                    128 * (blockIdx.x * kMixerLines + line - kKeyLines));
    }
    if (line < rows(chunk))
      prefetch_line(layer_.qkv + int64_t{first_row(chunk) + line} * layer_.shape.channels() + channel);
  }

  __device__ __forceinline__ void fetch(const Keys* keys, const ChunkMixers* mixers) const {
    const int thread = kFeeders - 1 - feeder();
    if (kBulk && thread > 0) return;
    const auto copy = [&](int offset, const auto* source) {
      if constexpr (kBulk) {
        copy_bulk(ring_.data() + offset, source, sizeof *source, ring_.full(kFetched));
      } else {
        for (int i = thread; i < sizeof *source / 16; i += kFeeders)
          copy_async(ring_.data() + offset + 16 * i, reinterpret_cast<const uint4*>(source) + i);
      }
    };
    if (kBulk) ring_.full(kFetched).expect(sizeof *keys + sizeof *mixers);
    copy(offsetof(Stage, keys), keys);
    copy(offsetof(Stage, mixers), mixers);
    if (!kBulk) ring_.full(kFetched).arrive_after_copies();
  }

  template <int kSteps>
  static __device__ __forceinline__ void to_fragments(Fragment (&a)[kSteps], const float (&c)[2 * kSteps][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) to_fragment(a[step], c[2 * step], c[2 * step + 1]);
  }

  // Each batch of products is started as early as it can be, so that most arithmetic hides behind one.
  __device__ __forceinline__ void advance(int chunk) {
    const uint32_t stage = ring_.data(), queries = stage, keys = stage + offsetof(ChunkKeys, keys);
    const uint32_t mixers = stage + offsetof(Stage, mixers);
    const float* decays = at_shared<float>(mixers + offsetof(ChunkMixers, decays));
    const float2 *from_start = reinterpret_cast<const float2*>(decays) + t(), *to_end = from_start + kChunkRows / 2;
    const auto scale_columns = [](auto& c, const float2* factors) {
#pragma unroll
      for (int i = 0; i < sizeof c / sizeof(float); ++i)
        c[i / 4][i % 4] *= i % 2 ? factors[i / 4 * 4].y : factors[i / 4 * 4].x;
    };

    float recalled[8][4], outputs[8][4];
    float(&updates)[8][4] = recalled;
    Fragment state[8];
    to_fragments(state, state_);
    ring_.await_full(kFetched);
    ring_.await_full(kValues);
    Core::settle(state), Core::settle(recalled), Core::settle(outputs);
    Core::begin();
#pragma unroll
    for (int step = 0; step < 8; ++step)
      Core::template multiply<8>(recalled, state[step], keys + step / 4 * kChunkPanelBytes, step % 4, step > 0);
    Core::commit();
    Core::begin();
#pragma unroll
    for (int step = 0; step < 8; ++step)
      Core::template multiply<8>(outputs, state[step], queries + step / 4 * kChunkPanelBytes, step % 4, step > 0);
    Core::commit();
    const int lane = lane_index();
    const uint32_t own_values =
        stage + offsetof(Stage, values) + panel_offset(lane / 16 * 8 + lane % 8, first_value_ % 64 / 8 + lane / 8 % 2);
    Fragment values[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) load_matrices<true>(values[step], own_values + step * 2048);
    Core::template await<1>();
    Core::settle(recalled);

    Fragment errors[4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 v = unpack_bf16(values[i / 4][i % 4]), decay = kPerChannel ? float2{1, 1} : from_start[i / 2 * 4];
      const float* r = recalled[i / 2] + i % 2 * 2;
      errors[i / 4][i % 4] = pack_bf16(v.x - decay.x * r[0], v.y - decay.y * r[1]);
    }
    Core::settle(errors);
    Core::begin();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      Core::template multiply_rows<8>(updates, errors[step], mixers + offsetof(ChunkMixers, solver), step, step > 0);
    Core::commit();
    Core::template await<1>();
    Core::settle(outputs);
    if constexpr (kPerChannel) {
      scale_columns(state_, from_start);
    } else {
      scale_columns(outputs, from_start);
      const float chunk_decay = decays[kChunkRows - 1];
#pragma unroll
      for (int i = 0; i < 64; ++i) state_[i / 4][i % 4] *= chunk_decay;
    }
    Core::settle(outputs), Core::settle(state_);
    Core::template await<0>();
    Core::settle(updates);

    Fragment plain[4], decayed[4];
    to_fragments(plain, updates);
    Core::settle(plain);
    Core::begin();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      Core::template multiply<8>(outputs, plain[step], mixers + offsetof(ChunkMixers, attention), step);
    Core::commit();
    if constexpr (!kPerChannel) scale_columns(updates, to_end);
    to_fragments(decayed, updates);
    Core::settle(decayed);
    const uint32_t last_keys = kPerChannel ? stage + offsetof(DecayedChunkKeys, to_end) : keys;
    Core::begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) Core::template multiply_rows<16>(state_, decayed[step], last_keys, step);
    Core::commit();
    Core::template await<1>();
    Core::settle(outputs);
    store_outputs(outputs, own_values, chunk);
    Core::template await<0>();
    Core::settle(state_);
    ring_.free().arrive();
  }

  __device__ __forceinline__ void store_outputs(const float (&outputs)[8][4], uint32_t own_values, int chunk) const {
    if (layer_.wide) {
      int row = 2 * t();
      pin(row);  // or the addresses would hold registers all through the loop
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (row + i / 4 * 8 + i % 2 >= rows(chunk)) continue;
        reinterpret_cast<float*>(
            layer_.recurrence)[at_.of(first_row(chunk) + row + i / 4 * 8 + i % 2) * kGdnDim + value(i / 2 % 2)] =
            outputs[i / 4][i % 4];
      }
    }
    Fragment packed[4];
    to_fragments(packed, outputs);
#pragma unroll
    for (int step = 0; step < 4; ++step) store_transposed(own_values + step * 2048, packed[step]);
  }

  const GdnPrefill& layer_;
  GdnHead at_;
  Ring ring_;
  RowSpan sequence_;
  int first_chunk_;
  int first_value_;
  float state_[16][4];
};

template <typename Core, bool kPerChannel>
__global__ void __launch_bounds__(kThreads + kFeeders, 1)
    scan_kernel(const __grid_constant__ GdnPrefill layer, int stages, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  Scan<Core, kPerChannel> scan(layer, shared, stages);
  if (warp_index() < kThreads / 32) {
    take_registers();
    scan.run(stamp);
  } else {
    give_registers<136>();
    scan.feed(stages, stamp);
  }
}

template <bool kPerChannel>
void launch_scan(const GdnPrefill& layer, const Queue& queue) {
  constexpr int kStageBytes = sizeof(ScanStage<kPerChannel>) + Ring::kBarrierBytes;
  const int stages = layer.shared_bytes / kStageBytes;
  const Grid grid{dim3(2, layer.shape.value_heads, queue.counts.prefills), kThreads + kFeeders, stages * kStageBytes};
  layer.wgmma ? enqueue<scan_kernel<GroupCore, kPerChannel>>(queue, grid, layer, stages)
              : enqueue<scan_kernel<WarpCore, kPerChannel>>(queue, grid, layer, stages);
}

}  // namespace

void launch(const GdnPrefill& layer, const Queue& queue) {
  switch (layer.pass) {
    case GdnPrefill::Pass::solve: return launch_gdn_solve(layer, queue);
    case GdnPrefill::Pass::scan: return (layer.channel_gates ? launch_scan<true> : launch_scan<false>)(layer, queue);
    case GdnPrefill::Pass::normalise: return launch_gdn_norm(layer, queue);
  }
}

}  // namespace sluice::cuda
