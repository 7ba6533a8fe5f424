#include "backends/cuda/kernels/mamba.cuh"
#include "backends/cuda/kernels/step_view.cuh"

// Mamba-2's convolution, and its recurrence for sequences that decode.
namespace sluice::cuda {
namespace {

constexpr int kConvolvers = 128;

// A thread takes four channels of one chunk, or of a sequence that decodes. Only that of a sequence's first rows reads
// the history, so it also writes it.
__global__ void __launch_bounds__(kConvolvers) convolve_kernel(const __grid_constant__ Mamba layer, uint64_t* stamp) {
  constexpr int kPast = kMambaConvWidth - 1, kBatch = 8;
  const int channels = layer.shape.channels(), channel = 4 * (blockIdx.x * kConvolvers + threadIdx.x);
  if (channel >= channels || (layer.decodes && blockIdx.y >= __ldcg(&layer.step.counts->decodes))) return;
  RowSpan span;
  if (layer.decodes) {
    const DecodeSpan own = load_struct(layer.step.decodes + blockIdx.y);
    span = {own.first_row, own.rows, own.slot, position_of(layer.step, own.slot, 0), 0, 0};
  } else {
    span = load_struct(layer.step.chunks + blockIdx.y);
  }
  const auto history = [&](int row) {
    return layer.history +
           (int64_t{span.slot} * layer.history_rows + (span.position + row) % layer.history_rows) * channels + channel;
  };
  const auto offset = [&](int row) { return int64_t{span.first_row + row} * channels + channel; };
  float4 taps[4], past[kPast];  // the oldest first
#pragma unroll
  for (int i = 0; i < 4; ++i) taps[i] = load_four(layer.conv + 4 * (channel + i));
  const float4 bias = layer.conv_bias ? load_four(layer.conv_bias + channel) : float4{};
#pragma unroll
  for (int i = 0; i < kPast; ++i)
    past[i] = span.before == 0 && span.position + i >= kPast ? load_four(history(i - kPast)) : float4{};
  await_predecessor(stamp);
#pragma unroll
  for (int i = 0; i < kPast && span.before > 0; ++i) past[i] = load_four(layer.qkv + offset(i - kPast));

  const int all = span.rows + span.after;
  for (int row = max(all - layer.history_rows, 0); row < all && span.before == 0; ++row)
    *reinterpret_cast<uint2*>(history(row)) = __ldcg(reinterpret_cast<const uint2*>(layer.qkv + offset(row)));
  for (int first = 0; first < span.rows; first += kBatch) {
    float4 inputs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      inputs[i] = first + i < span.rows ? load_four(layer.qkv + offset(first + i)) : float4{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= span.rows) break;
      const float4 a = past[0], b = past[1], c = past[2], d = inputs[i];
      const float4 sums{dot(taps[0], {a.x, b.x, c.x, d.x}), dot(taps[1], {a.y, b.y, c.y, d.y}),
                        dot(taps[2], {a.z, b.z, c.z, d.z}), dot(taps[3], {a.w, b.w, c.w, d.w})};
      store_four(layer.convolved + offset(first + i), each_of(sums + bias, [](float x) { return silu(x); }));
      past[0] = b, past[1] = c, past[2] = d;
    }
  }
}

constexpr int kThreads = 256;

// A block takes one head of one sequence. A warp holds kValues rows of the state at a time, with the keys along its
// lanes. Shared memory has the log, then the step's updates, then its queries.
template <int kFours>
class Decoder {
 public:
  static constexpr int kValues = 8 / kFours;

  static int shared_bytes(const Mamba& layer) {
    return 4 * layer.log_entries * (2 * layer.shape.log_floats() + layer.shape.key_dim);
  }

  __device__ __forceinline__ Decoder(const Mamba& layer, float* shared)
      : layer_(layer),
        shape_(layer.shape),
        at_{layer, static_cast<int>(blockIdx.x)},
        span_(load_struct(layer.step.decodes + blockIdx.y)),
        log_(shared),
        updates_(log_ + layer.log_entries * shape_.log_floats()),
        queries_(updates_ + layer.log_entries * shape_.log_floats()) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    const Run& run = layer_.step.runs[span_.slot];
    const int folded = __ldcg(&run.folded), logged = __ldcg(&run.position) - folded, floats = shape_.log_floats();
    const bool folds = gdn_folds(logged, span_.rows, layer_.log_entries);
    for (int i = 4 * threadIdx.x; i < logged * floats; i += 4 * kThreads)
      copy_async(shared_address(log_ + i), at_.log(span_.slot) + i);
    const float skip = __ldg(layer_.skip + at_.head);

#pragma unroll 1
    for (int done = 0; done < shape_.value_dim; done += kThreads / 32 * kValues) {
      first_value_ = done + warp_index() * kValues;
      for_each_stored([&](float4& four, float4* stored) { four = folded > 0 ? __ldcs(stored) : float4{}; });
      if (done == 0) await_all_copies(), __syncthreads();
      for (int i = 0; i < logged && live(); ++i) apply(log_ + i * floats);
      if (folds) for_each_stored([&](float4& four, float4* stored) { __stcs(stored, four); });
      if (done == 0) {
        await_predecessor(stamp);
        make_updates(at_.log(span_.slot) + (folds ? 0 : logged) * floats);
      }
      for (int row = 0; row < span_.rows && live(); ++row) {
        const int value = first_value_ + lane_index() % kValues;
        const float own = load(at_.value(span_.first_row + row) + value);
        apply(updates_ + row * floats);
        const float recalled = recall(queries_ + row * shape_.key_dim);
        if (lane_index() < kValues) at_.store(span_.first_row + row, value, recalled + skip * own);
      }
    }
  }

 private:
  __device__ __forceinline__ bool live() const { return first_value_ < shape_.value_dim; }
  static __device__ __forceinline__ int key(int four) { return 128 * four + 4 * lane_index(); }

  __device__ __forceinline__ float4 keys_of(const float* vector, int four) const {
    return key(four) < shape_.key_dim ? *reinterpret_cast<const float4*>(vector + key(four)) : float4{};
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_stored(Visit visit) {
    float* rows = at_.state(span_.slot) + first_value_ * shape_.key_dim;
#pragma unroll
    for (int i = 0; i < kValues * kFours; ++i) {
      if (live() && key(i % kFours) < shape_.key_dim)
        visit(state_[i / kFours][i % kFours],
              reinterpret_cast<float4*>(rows + i / kFours * shape_.key_dim + key(i % kFours)));
    }
  }

  // A warp makes a row's update, for this block and for the log.
  __device__ __forceinline__ void make_updates(float* entries) const {
    for (int row = warp_index(); row < span_.rows; row += kThreads / 32) {
      const auto file = [&](int index, float4 four) {
        const int offset = row * shape_.log_floats() + index;
        *reinterpret_cast<float4*>(updates_ + offset) = *reinterpret_cast<float4*>(entries + offset) = four;
      };
      const int index = span_.first_row + row;
      const float step = at_.step(index);
      for (int i = 4 * lane_index(); i < shape_.key_dim; i += 128) {
        *reinterpret_cast<float4*>(queries_ + row * shape_.key_dim + i) = load_four(at_.query(index) + i);
        file(i, load_four(at_.key(index) + i));
      }
      for (int i = 4 * lane_index(); i < shape_.value_dim; i += 128)
        file(shape_.key_dim + i, load_four(at_.value(index) + i) * step);
      if (lane_index() == 0) file(shape_.key_dim + shape_.value_dim, {fast_exp2(at_.log2_decay(step))});
    }
    __syncthreads();
  }

  __device__ __forceinline__ void apply(const float* update) {
    const float decay = update[shape_.key_dim + shape_.value_dim];
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      const float4 keys = keys_of(update, four);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        state_[i][four] = state_[i][four] * decay;
        accumulate(state_[i][four], update[shape_.key_dim + first_value_ + i], keys);
      }
    }
  }

  // Lane i gets that of value i % kValues.
  __device__ __forceinline__ float recall(const float* query) const {
    float sums[kValues] = {};
#pragma unroll
    for (int i = 0; i < kValues * kFours; ++i)
      sums[i % kValues] += dot(state_[i % kValues][i / kValues], keys_of(query, i / kValues));
    return lanes_sums<32>(sums);
  }

  const Mamba& layer_;
  const MambaShape& shape_;
  MambaHead at_;
  DecodeSpan span_;
  float *log_, *updates_, *queries_;
  int first_value_ = 0;
  float4 state_[kValues][kFours] = {};
};

template <int kFours>
__global__ void __launch_bounds__(kThreads, 3) decode_kernel(const __grid_constant__ Mamba layer, uint64_t* stamp) {
  extern __shared__ __align__(16) float shared[];
  if (blockIdx.y < __ldcg(&layer.step.counts->decodes)) Decoder<kFours>(layer, shared).run(stamp);
}

}  // namespace

void launch(const Mamba& layer, const Queue& queue) {
  if (layer.pass == Mamba::Pass::convolve) {
    const dim3 blocks(ceil_div(layer.shape.channels(), 4 * kConvolvers),
                      layer.decodes ? layer.sequences : queue.counts.chunks);
    return enqueue<convolve_kernel>(queue, {blocks, kConvolvers}, layer);
  }
  if (!layer.decodes) return launch_mamba_scan(layer, queue);
  dispatch<1, 2>(ceil_div(layer.shape.key_dim, 128), [&](auto fours) {
    const Grid grid{dim3(layer.shape.value_heads, layer.sequences), kThreads,
                    Decoder<fours.value>::shared_bytes(layer)};
    enqueue<decode_kernel<fours.value>>(queue, grid, layer);
  });
}

}  // namespace sluice::cuda
