#include "backends/cuda/kernels/gdn.cuh"

// The delta rule in chunks of 64 rows (Yang et al., arXiv 2406.06484). With G the log decay summed from the chunk's
// start, and D[t][j] = exp(G_t - G_j) for j <= t:
//
//   T = (I + strictly lower part of diag(beta) D * K K^T)^-1 diag(beta)      P = D * Q K^T
//   U = T (V - diag(exp G) K S^T)      O = diag(exp G) Q S^T + P U      S = exp(G_last) S + U^T diag(D[last]) K
//
// T and P do not depend on S, so `solve` makes them for all chunks at once, and `scan` is left with five products.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPanelBytes = kChunkRows * kPanelRowBytes;
constexpr int kMixerSize = kChunkRows * kChunkRows;
constexpr int kStageBytes = 6 * kPanelBytes;  // of the scan: q, k, T and P

// A warp takes 16 rows of one head of q, k or v.
__global__ void __launch_bounds__(kThreads) convolve_kernel(const __grid_constant__ GdnPrefill layer, uint64_t* stamp) {
  constexpr int kRows = kChunkRows / 4, kPast = kGdnConvWidth - 1;
  const RowSpan chunk = load_struct(layer.step.chunks + blockIdx.y);
  const int channels = layer.shape.channels(), channel = blockIdx.x * kGdnDim + 4 * lane_index();
  const int first = warp_index() * kRows;
  float4 taps[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) taps[i] = __ldg(reinterpret_cast<const float4*>(layer.conv) + channel + i);
  await_predecessor(stamp);

  uint2 inputs[kPast + kRows];
#pragma unroll
  for (int i = 0; i < kPast + kRows; ++i) {
    const int row = first + i - kPast;
    const Bf16* source = i >= kPast || row >= -chunk.before ? layer.qkv + int64_t{chunk.first_row + row} * channels
                                                            : history_row(layer, chunk.slot, chunk.position + row);
    inputs[i] = row < chunk.rows && chunk.position + row >= 0 ? __ldcg(reinterpret_cast<const uint2*>(source + channel))
                                                              : uint2{};
  }
  const int part = min(blockIdx.x / layer.shape.key_heads, kValue);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float4 a = unpack_bf16(inputs[i]), b = unpack_bf16(inputs[i + 1]);
    const float4 c = unpack_bf16(inputs[i + 2]), d = unpack_bf16(inputs[i + 3]);
    float4 x = {silu(dot(taps[0], {a.x, b.x, c.x, d.x})), silu(dot(taps[1], {a.y, b.y, c.y, d.y})),
                silu(dot(taps[2], {a.z, b.z, c.z, d.z})), silu(dot(taps[3], {a.w, b.w, c.w, d.w}))};
    if (part != kValue) x = x * (rsqrtf(lanes_sum(dot(x, x)) + kGdnNormEps) * (part == kQuery ? kGdnQueryScale : 1));
    if (first + i < chunk.rows)
      store_four(layer.activations + int64_t{chunk.first_row + first + i} * channels + channel, x);
  }
}

// Copies 64 columns of `rows` rows to a panel, and zeroes its other rows.
__device__ __forceinline__ void copy_panel(uint32_t panel, const Bf16* source, int stride, int rows) {
  const int first_row = threadIdx.x % kThreads / 8, piece = threadIdx.x % 8;
#pragma unroll
  for (int round = 0; round < 4; ++round) {
    const int row = first_row + 16 * round;
    copy_async(panel + panel_offset(first_row, piece) + round * 2048,
               source + (row < rows ? row : 0) * stride + 8 * piece, row < rows);
  }
}

// Fills four panels: two of q, then two of k.
__device__ __forceinline__ void copy_queries_and_keys(uint32_t panels, const GdnPrefill& layer, const GdnHead& at,
                                                      int first_row, int rows) {
  const int channels = layer.shape.channels();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    copy_panel(panels + i * kPanelBytes,
               layer.activations + int64_t{first_row} * channels + at.channel(i / 2) + i % 2 * 64, channels, rows);
  }
}

__global__ void __launch_bounds__(kThreads) solve_kernel(const __grid_constant__ GdnPrefill layer, uint64_t* stamp) {
  constexpr int kStride = kChunkRows + 4;
  __shared__ __align__(1024) std::byte panels[4 * kPanelBytes];  // afterwards the matrix to invert
  __shared__ float log_decays[kChunkRows], betas[kChunkRows];
  const GdnHead at{layer, static_cast<int>(blockIdx.x)};
  const RowSpan chunk = load_struct(layer.step.chunks + blockIdx.y);
  const int warp = warp_index(), lane = lane_index();
  await_predecessor(stamp);

  const uint32_t queries = shared_address(panels), keys = queries + 2 * kPanelBytes;
  copy_queries_and_keys(queries, layer, at, chunk.first_row, chunk.rows);
  if (warp == 0) {
    float before = 0;
#pragma unroll
    for (int row = lane; row < kChunkRows; row += 32) {
      const float2 gates = row < chunk.rows ? at.load_gates(chunk.first_row + row) : float2{-INFINITY, -INFINITY};
      float sum = log_decay(gates.y, __ldg(layer.dt_bias + at.head), __ldg(layer.decay_rate + at.head));
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane >= distance) sum += earlier;
      }
      sum += before;
      before = __shfl_sync(kAllLanes, sum, 31);
      betas[row] = row < chunk.rows ? sigmoid(gates.x) : 0;
      log_decays[row] = layer.log_decays[at.of(blockIdx.y) * kChunkRows + row] = sum;
    }
  }
  await_all_copies();
  __syncthreads();

  float kk[8][4] = {}, qk[8][4] = {};
#pragma unroll
  for (int step = 0; step < 8; ++step) {
    const int panel = step / 4 * kPanelBytes;
    WarpCore::multiply_panels(kk, keys + panel, keys + panel, step % 4);
    WarpCore::multiply_panels(qk, queries + panel, keys + panel, step % 4);
  }
  __syncthreads();

  float* lower = reinterpret_cast<float*>(panels);
  Bf16* mixers = layer.mixers + at.of(blockIdx.y) * 2 * kMixerSize;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int n = i / 2, e = i % 2 * 2, row = 16 * warp + lane / 4 + 4 * e, col = 8 * n + lane % 4 * 2;
    const float to_even = log_decays[row] - log_decays[col], to_odd = log_decays[row] - log_decays[col + 1];
    const float even = __expf(col <= row ? to_even : -INFINITY), odd = __expf(col < row ? to_odd : -INFINITY);
    *reinterpret_cast<float2*>(lower + row * kStride + col) = {kk[n][e] * even * betas[row],
                                                               kk[n][e + 1] * odd * betas[row]};
    store_pair(mixers + kMixerSize + row * kChunkRows + col, qk[n][e] * even, qk[n][e + 1] * odd);
  }
  __syncthreads();

  // Forward substitution, a thread for each column.
  if (threadIdx.x >= kChunkRows) return;
  float column[kChunkRows];
#pragma unroll
  for (int row = 0; row < kChunkRows; ++row) {
    float sums[2] = {row == threadIdx.x ? betas[row] : 0, 0};
#pragma unroll
    for (int j = 0; j < row; ++j) sums[j % 2] -= lower[row * kStride + j] * column[j];
    column[row] = sums[0] + sums[1];
    mixers[row * kChunkRows + threadIdx.x] = narrow(column[row]);
  }
}

struct ChunkDecays {
  float from_start[kChunkRows];  // exp G
  float to_end[kChunkRows];      // D[last]
};

// A block carries half of one head's state through a sequence, each warp 16 values by all keys. Everything is
// transposed, so that each product's result is the next one's A and never leaves the registers. The chain of products
// is bound by latency, so four more warps prepare the next chunk.
template <typename Core>
class Scan {
 public:
  __device__ __forceinline__ Scan(const GdnPrefill& layer, std::byte* shared)
      : layer_(layer),
        at_{layer, static_cast<int>(blockIdx.y)},
        shared_(shared),
        sequence_(load_struct(layer.step.prefills + blockIdx.z)),
        first_chunk_(__ldcg(layer.step.first_chunks + blockIdx.z)),
        first_value_(blockIdx.x * 64 + warp_index() * 16) {}

  __device__ __forceinline__ void feed(uint64_t* stamp) {
    await_predecessor(stamp);
    for (int chunk = 0; rows(chunk) > 0; ++chunk) {
      fill_stage(chunk);
      synchronise_first<2 * kThreads>();  // this stage is full, and the other is free
    }
  }

  __device__ __forceinline__ void run(uint64_t* stamp) {
    restore_state();
    await_predecessor(stamp);
    request_values(0);
    for (int chunk = 0; rows(chunk) > 0; ++chunk) {
      synchronise_first<2 * kThreads>();
      advance(chunk);
    }
    for_each_state_pair([&](float& even, float& odd, int value, int key) {
      *reinterpret_cast<float2*>(at_.state(sequence_.slot) + value * kGdnDim + key) = {even, odd};
    });
  }

 private:
  __device__ __forceinline__ int g() const { return lane_index() / 4; }
  __device__ __forceinline__ int t() const { return lane_index() % 4; }
  // The value in row g() + 8 * half of the warp's fragments. The order gives a thread four neighbours once transposed.
  __device__ __forceinline__ int value(int half) const { return first_value_ + g() / 2 * 4 + 2 * half + g() % 2; }
  __device__ __forceinline__ int rows(int chunk) const { return min(kChunkRows, sequence_.rows - chunk * kChunkRows); }
  __device__ __forceinline__ int first_row(int chunk) const { return sequence_.first_row + chunk * kChunkRows; }
  __device__ __forceinline__ uint32_t stage(int chunk) const {
    return shared_address(shared_) + chunk % 2 * kStageBytes;
  }

  __device__ __forceinline__ ChunkDecays& decays(int chunk) const {
    return reinterpret_cast<ChunkDecays*>(shared_ + 2 * kStageBytes)[chunk % 2];
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_state_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      visit(state_[i / 2][i % 2 * 2], state_[i / 2][i % 2 * 2 + 1], value(i % 2), i / 2 * 8 + 2 * t());
    }
  }

  __device__ __forceinline__ void restore_state() {
    const int folded = __ldcg(&layer_.step.runs[sequence_.slot].folded);
    for_each_state_pair([&](float& even, float& odd, int value, int key) {
      const float2* stored = reinterpret_cast<const float2*>(at_.state(sequence_.slot) + value * kGdnDim + key);
      const float2 pair = folded > 0 ? __ldcg(stored) : float2{};
      even = pair.x, odd = pair.y;
    });
    for (int j = 0; j < sequence_.position - folded; ++j) {
      const float* entry = at_.log(sequence_.slot) + j * kGdnLogFloats;
      for_each_state_pair([&](float& even, float& odd, int value, int key) {
        even = even * entry[2 * kGdnDim] + entry[kGdnDim + value] * entry[key];
        odd = odd * entry[2 * kGdnDim] + entry[kGdnDim + value] * entry[key + 1];
      });
    }
  }

  __device__ __forceinline__ void fill_stage(int chunk) {
    const int64_t index = at_.of(first_chunk_ + chunk);
    copy_queries_and_keys(stage(chunk), layer_, at_, first_row(chunk), rows(chunk));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copy_panel(stage(chunk) + (4 + i) * kPanelBytes, layer_.mixers + (2 * index + i) * kMixerSize, kChunkRows,
                 kChunkRows);
    }
    if (const int row = threadIdx.x % kThreads; row < kChunkRows) {
      const float* sums = layer_.log_decays + index * kChunkRows;
      const float sum = __ldcg(sums + row), last = __ldcg(sums + kChunkRows - 1);
      decays(chunk).from_start[row] = __expf(sum);
      decays(chunk).to_end[row] = __expf(last - sum);
    }
    await_all_copies();
    Core::see_shared_writes();
  }

  __device__ __forceinline__ void request_values(int chunk) {
    const Bf16* values = layer_.activations + at_.channel(kValue) + first_value_ + 4 * t();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = 8 * i + g();
      const Bf16* four = values + int64_t{first_row(chunk) + row} * layer_.shape.channels();
      values_[i] = row < rows(chunk) ? __ldcg(reinterpret_cast<const uint2*>(four)) : uint2{};
    }
  }

  template <int kSteps>
  static __device__ __forceinline__ void to_fragments(Fragment (&a)[kSteps], const float (&c)[2 * kSteps][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) to_fragment(a[step], c[2 * step], c[2 * step + 1]);
  }

  __device__ __forceinline__ void advance(int chunk) {
    const uint32_t queries = stage(chunk), keys = queries + 2 * kPanelBytes;
    const uint32_t solver = queries + 4 * kPanelBytes, attention = solver + kPanelBytes;
    float recalled[8][4] = {}, outputs[8][4] = {};
    Fragment state[8];
    to_fragments(state, state_);
    Core::settle(recalled), Core::settle(outputs);
    Core::begin();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      Core::template multiply<8>(recalled, state[step], keys + step / 4 * kPanelBytes, step % 4);
      Core::template multiply<8>(outputs, state[step], queries + step / 4 * kPanelBytes, step % 4);
    }
    Core::commit();
    uint32_t values[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = transpose(i % 2 ? values_[i / 2].y : values_[i / 2].x);
    request_values(chunk + 1);
    Core::template await<0>();
    Core::settle(recalled), Core::settle(outputs);

    const float2* from_start = reinterpret_cast<const float2*>(decays(chunk).from_start) + t();
    const float2* to_end = reinterpret_cast<const float2*>(decays(chunk).to_end) + t();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 v = unpack_bf16(values[i]), decay = from_start[i / 2 * 4];
      float *r = recalled[i / 2] + i % 2 * 2, *o = outputs[i / 2] + i % 2 * 2;
      r[0] = v.x - decay.x * r[0], r[1] = v.y - decay.y * r[1];
      o[0] *= decay.x, o[1] *= decay.y;
    }
    Fragment a[4];
    to_fragments(a, recalled);
    float updates[8][4] = {};
    Core::settle(updates);
    Core::begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) Core::template multiply<8>(updates, a[step], solver, step);
    Core::commit();
    const float chunk_decay = decays(chunk).from_start[kChunkRows - 1];
#pragma unroll
    for (int i = 0; i < 64; ++i) state_[i / 4][i % 4] *= chunk_decay;
    Core::template await<0>();
    Core::settle(updates);

    Fragment decayed[4];
    to_fragments(a, updates);
#pragma unroll
    for (int i = 0; i < 32; ++i) updates[i / 4][i % 4] *= i % 2 ? to_end[i / 4 * 4].y : to_end[i / 4 * 4].x;
    to_fragments(decayed, updates);
    Core::settle(outputs), Core::settle(state_);
    Core::begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) Core::template multiply<8>(outputs, a[step], attention, step);
    Core::commit();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      Core::multiply_rows(state_ + i % 2 * 8, decayed[i / 2], keys + i % 2 * kPanelBytes, i / 2);
    Core::commit();
    Core::template await<1>();
    Core::settle(outputs);
    store_outputs(outputs, chunk);
    Core::template await<0>();
    Core::settle(state_);
  }

  __device__ __forceinline__ void store_outputs(const float (&outputs)[8][4], int chunk) const {
    const auto start = [&](int row) { return at_.of(first_row(chunk) + row) * kGdnDim; };
    if (layer_.wide) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int row = i / 4 * 8 + 2 * t() + i % 2;
        if (row < rows(chunk))
          reinterpret_cast<float*>(layer_.recurrence)[start(row) + value(i / 2 % 2)] = outputs[i / 4][i % 4];
      }
      return;
    }
    uint2 fours[8];  // all first: a store's branch would wait for each transposition in turn
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      fours[i] = {transpose(pack_bf16(outputs[i][0], outputs[i][1])),
                  transpose(pack_bf16(outputs[i][2], outputs[i][3]))};
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = 8 * i + g();
      if (row < rows(chunk))
        *reinterpret_cast<uint2*>(layer_.recurrence + 2 * (start(row) + first_value_ + 4 * t())) = fours[i];
    }
  }

  const GdnPrefill& layer_;
  GdnHead at_;
  std::byte* shared_;
  RowSpan sequence_;
  int first_chunk_;
  int first_value_;
  float state_[16][4];
  uint2 values_[8];  // of the next chunk, not yet transposed
};

template <typename Core>
__global__ void __launch_bounds__(2 * kThreads) scan_kernel(const __grid_constant__ GdnPrefill layer, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  Scan<Core> scan(layer, shared);
  warp_index() < kThreads / 32 ? scan.run(stamp) : scan.feed(stamp);
}

// The gated norm. It also keeps each sequence's last inputs, which `convolve` could not overwrite while reading them.
__global__ void __launch_bounds__(kThreads)
    normalise_kernel(const __grid_constant__ GdnPrefill layer, uint64_t* stamp) {
  constexpr int kBatch = 8;
  const GdnHead at{layer, static_cast<int>(blockIdx.x)};
  const RowSpan chunk = load_struct(layer.step.chunks + blockIdx.y);
  const float4 scale = __ldg(reinterpret_cast<const float4*>(layer.norm) + lane_index());
  await_predecessor(stamp);

  for (int first = warp_index() * kBatch; first < chunk.rows; first += kThreads / 32 * kBatch) {
    const auto index = [&](int i) {
      return at.of(chunk.first_row + min(first + i, chunk.rows - 1)) * kGdnDim + 4 * lane_index();
    };
    float4 x[kBatch], z[kBatch];
    const auto load_rows = [&](bool wide) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        x[i] = load_four(layer.recurrence, index(i), wide), z[i] = load_four(layer.z, index(i), wide);
    };
    layer.wide ? load_rows(true) : load_rows(false);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float4 y = x[i] * rsqrtf(lanes_sum(dot(x[i], x[i])) / kGdnDim + layer.eps);
      store_four(layer.output + index(i), {y.x * scale.x * silu(z[i].x), y.y * scale.y * silu(z[i].y),
                                           y.z * scale.z * silu(z[i].z), y.w * scale.w * silu(z[i].w)});
    }
  }

  const int channels = layer.shape.channels();
  for (int row = max(chunk.rows + chunk.after - (kGdnConvWidth - 1), 0); row < chunk.rows; ++row) {
    for (int channel = blockIdx.x * kThreads + threadIdx.x; channel < channels; channel += gridDim.x * kThreads) {
      history_row(layer, chunk.slot, chunk.position + row)[channel] =
          __ldcg(layer.qkv + int64_t{chunk.first_row + row} * channels + channel);
    }
  }
}

}  // namespace

void launch(const GdnPrefill& layer, const Queue& queue) {
  const Grid per_head_and_chunk{dim3(layer.shape.value_heads, queue.counts.chunks), kThreads};
  const Grid scan{dim3(2, layer.shape.value_heads, queue.counts.prefills), 2 * kThreads,
                  2 * (kStageBytes + sizeof(ChunkDecays))};
  switch (layer.pass) {
    case GdnPrefill::Pass::convolve:
      return enqueue<convolve_kernel>(queue, {dim3(layer.shape.channels() / kGdnDim, queue.counts.chunks), kThreads},
                                      layer);
    case GdnPrefill::Pass::solve: return enqueue<solve_kernel>(queue, per_head_and_chunk, layer);
    case GdnPrefill::Pass::scan:
      return layer.wgmma ? enqueue<scan_kernel<GroupCore>>(queue, scan, layer)
                         : enqueue<scan_kernel<WarpCore>>(queue, scan, layer);
    case GdnPrefill::Pass::normalise: return enqueue<normalise_kernel>(queue, per_head_and_chunk, layer);
  }
}

}  // namespace sluice::cuda
