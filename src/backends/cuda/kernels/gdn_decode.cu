#include "backends/cuda/kernels/gdn.cuh"

// The gated delta net for a sequence that decodes, from the packed projections to the gated norm. A block holds one
// head's state in registers, and rebuilds it from the checkpoint and the log while the projection is still running
// (ReplaySSM, Dao AI Lab, 2026). New rows only append to the log, so rejecting a draft undoes nothing, and the
// checkpoint is written only when the log has no room for them.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kConvolvers = 3 * kGdnDim / 2;  // threads, of two channels each
constexpr int kGroupRows = 4;                 // whose keys and queries fill the narrow side of one product

struct Shared {
  float log[kGdnLongestLog][kGdnLogFloats];
  Bf16 keys_and_queries[2 * kMaxRunRows][kGdnDim + 16];  // of each row in turn, not normalised
  float values[kMaxRunRows][kGdnDim + 8];                // replaced by the outputs
  float4 output_gates[kMaxRunRows][kGdnDim / 4];         // silu(z) times the norm's scale
  float2 gates[kMaxRunRows];                             // beta and the decay
};

// The first of a lane's two values.
__device__ __forceinline__ int lane_value() { return threadIdx.x / 4 * 2; }

__device__ __forceinline__ uint32_t to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// A warp's 16 values of the state by all keys, as tiles of C. Of each 16 keys, one tile has the even ones and the next
// the odd ones, which gives a lane four neighbours.
class State {
 public:
  __device__ __forceinline__ void load(const float* state) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 four = __ldcs(reinterpret_cast<const float4*>(state) + index(i));
      at(i, 0) = four.x, at(i, 1) = four.y, at(i, 2) = four.z, at(i, 3) = four.w;
    }
  }

  __device__ __forceinline__ void store(float* state) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      __stcs(reinterpret_cast<float4*>(state) + index(i), float4{at(i, 0), at(i, 1), at(i, 2), at(i, 3)});
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < 64; ++i) tiles_[i / 4][i % 4] = 0;
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < 64; ++i) tiles_[i / 4][i % 4] *= factor;
  }

  // Adds four updates u k^T, of which a lane gives number t. `pair(i)` is its keys i and i + 1, which are exact in
  // bf16.
  template <typename Pair>
  __device__ __forceinline__ void add(float2 u, Pair pair) {
    const uint32_t a0 = to_tf32(u.x), a1 = to_tf32(u.y);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float2 keys = pair(16 * j + lane_index() / 4 * 2);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        float(&c)[4] = tiles_[2 * j + odd];
        asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a0), "r"(a1), "r"(__float_as_uint(odd ? keys.y : keys.x)));
      }
    }
  }

  // Multiplies eight vectors by the state and by each other. A lane gives number g.
  __device__ __forceinline__ void multiply(const Bf16* vector, float (&recalled)[4], float (&products)[4]) {
    float chains[2][2][4] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint2 b = reinterpret_cast<const uint2*>(vector)[4 * j + lane_index() % 4];
      const auto pair = [&](int half, int key) { return pack_bf16(at(2 * j + half, key), at(2 * j + half, key + 1)); };
      mma(chains[0][j % 2], {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)}, b.x, b.y);
      mma(chains[1][j % 2], {b.x, 0, b.y, 0}, b.x, b.y);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      recalled[i] = chains[0][0][i] + chains[0][1][i], products[i] = chains[1][0][i] + chains[1][1][i];
  }

 private:
  // A lane's four number i is of value i % 2 and of the (i / 2)th 16 keys.
  static __device__ __forceinline__ int index(int i) {
    return (lane_value() + i % 2) * (kGdnDim / 4) + i / 2 * 4 + lane_index() % 4;
  }

  __device__ __forceinline__ float& at(int i, int key) { return tiles_[i / 2 * 2 + key % 2][i % 2 * 2 + key / 2]; }

  float tiles_[16][4];
};

__device__ __forceinline__ void replay(State& state, const Shared& shared, int logged) {
  const int lane = lane_index();
  float decay_from = lane < logged ? shared.log[lane][2 * kGdnDim] : 1;  // becomes the product from this update on
#pragma unroll
  for (int distance = 1; distance < kGdnLongestLog; distance *= 2)
    decay_from *= __shfl_down_sync(kAllLanes, decay_from, distance);
  state.scale(__shfl_sync(kAllLanes, decay_from, 0));
#pragma unroll 1
  for (int first = 0; first < logged; first += 4) {
    const int index = first + lane % 4;
    const float* entry = shared.log[min(index, logged - 1)];
    const float decay = __shfl_sync(kAllLanes, decay_from, index + 1), weight = index < logged ? decay : 0;
    const float2 u = *reinterpret_cast<const float2*>(entry + kGdnDim + lane_value());
    state.add({u.x * weight, u.y * weight}, [&](int key) { return *reinterpret_cast<const float2*>(entry + key); });
  }
}

// Two channels of the convolution.
class Convolver {
 public:
  __device__ __forceinline__ Convolver(const GdnHead& at, const DecodeSpan& span, int position)
      : layer_(at.layer), span_(span), part_(threadIdx.x / 64), channel_(at.channel(part_) + threadIdx.x % 64 * 2) {
    if (threadIdx.x >= kConvolvers) return;
    even_ = __ldg(reinterpret_cast<const float4*>(layer_.conv) + channel_);
    odd_ = __ldg(reinterpret_cast<const float4*>(layer_.conv) + channel_ + 1);
    place_ = position % layer_.history_rows;
#pragma unroll
    for (int age = 1; age < kGdnConvWidth; ++age) {
      const int place = place_ - age + (place_ < age ? layer_.history_rows : 0);
      past_[age - 1] = position >= age ? load_pair(history_at(layer_, span.slot, place) + channel_) : 0;
    }
    remembers_ = part_ == kValue || at.head % (layer_.shape.value_heads / layer_.shape.key_heads) == 0;
  }

  // Fills in the rows' queries, keys and values, and the keys of their entries in the log.
  __device__ __forceinline__ void run(Shared& shared, float* entries) {
    const int channels = layer_.shape.channels(), column = threadIdx.x % 64 * 2;
#pragma unroll 1
    for (int first = 0; first < span_.rows; first += kGroupRows) {
      uint32_t inputs[kGroupRows];
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) {
        if (first + i < span_.rows)
          inputs[i] = load_pair(layer_.qkv + int64_t{span_.first_row + first + i} * channels + channel_);
      }
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) {
        const int row = first + i;
        if (row >= span_.rows) break;
        const float2 x = next(inputs[i]);
        if (part_ == kValue) {
          *reinterpret_cast<float2*>(&shared.values[row][column]) = x;
        } else {
          const uint32_t pair = pack_bf16(x.x, x.y);
          *reinterpret_cast<uint32_t*>(&shared.keys_and_queries[2 * row + (part_ == kQuery)][column]) = pair;
          if (part_ == kKey) *reinterpret_cast<float2*>(entries + row * kGdnLogFloats + column) = unpack_bf16(pair);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ float2 next(uint32_t input) {
    const float2 a = unpack_bf16(past_[2]), b = unpack_bf16(past_[1]), c = unpack_bf16(past_[0]);
    const float2 d = unpack_bf16(input);
    past_[2] = past_[1], past_[1] = past_[0], past_[0] = input;
    if (remembers_) *reinterpret_cast<uint32_t*>(history_at(layer_, span_.slot, place_) + channel_) = input;
    place_ = place_ + 1 == layer_.history_rows ? 0 : place_ + 1;
    return {silu(dot(even_, {a.x, b.x, c.x, d.x})), silu(dot(odd_, {a.y, b.y, c.y, d.y}))};
  }

  const GdnLayer& layer_;
  const DecodeSpan& span_;
  int part_, channel_;
  float4 even_, odd_;
  uint32_t past_[kGdnConvWidth - 1];  // newest first
  int place_;
  bool remembers_;
};

// Rows [first, first + kGroupRows) of those below `rows`, of which a lane has number t. Each row's update corrects what
// the later ones recall from the state, which advances only if more rows follow.
__device__ __forceinline__ void recur(State& state, Shared& shared, int first, int rows, float* entries) {
  const int g = lane_index() / 4, t = lane_index() % 4, row = min(first + t, rows - 1);
  float recalled[4], products[4];  // by the row's key, then by its query
  state.multiply(shared.keys_and_queries[min(2 * first + g, 2 * rows - 1)], recalled, products);
  const auto product = [&](int vector, int with) { return __shfl_sync(kAllLanes, products[with], 4 * vector + t); };
  const float k_factor = fast_rsqrt(product(2 * t, 0) + kGdnNormEps);
  const float q_factor = fast_rsqrt(product(2 * t + 1, 1) + kGdnNormEps) * kGdnQueryScale;
  float2* value = reinterpret_cast<float2*>(&shared.values[row][lane_value()]);
  const float2 v = *value;
  const float gain = shared.gates[row].x * k_factor;  // so that the update is u times the key as it is

  float2 u = {};
  float decay_after = 1, decay_of_all = 1;
#pragma unroll
  for (int j = 0; j < kGroupRows; ++j) {
    if (first + j >= rows) break;
    const float decay = shared.gates[first + j].y, by_key = product(2 * j, 0), by_query = product(2 * j, 1);
    if (t == j) u = {gain * (v.x - decay * k_factor * recalled[0]), gain * (v.y - decay * k_factor * recalled[2])};
    const float x = __shfl_sync(kAllLanes, u.x, j, 4), y = __shfl_sync(kAllLanes, u.y, j, 4);
    if (t >= j) {
      recalled[0] = recalled[0] * decay + by_key * x, recalled[1] = recalled[1] * decay + by_query * x;
      recalled[2] = recalled[2] * decay + by_key * y, recalled[3] = recalled[3] * decay + by_query * y;
    } else {
      decay_after *= decay;
    }
    decay_of_all *= decay;
  }
  __syncwarp();
  if (first + t < rows) {
    *value = {recalled[1] * q_factor, recalled[3] * q_factor};
    *reinterpret_cast<float2*>(entries + row * kGdnLogFloats + kGdnDim + lane_value()) = u;
  }
  if (first + kGroupRows >= rows) return;
  state.scale(decay_of_all);
  state.add({u.x * decay_after, u.y * decay_after}, [&](int key) {
    return unpack_bf16(*reinterpret_cast<const uint32_t*>(&shared.keys_and_queries[2 * row][key]));
  });
}

// By one warp.
__device__ __forceinline__ void gate_outputs(const GdnHead& at, const DecodeSpan& span, float4 scale, Shared& shared) {
#pragma unroll 1
  for (int first = 0; first < span.rows; first += kGroupRows) {
    float4 z[kGroupRows];
    const auto load_rows = [&](bool wide) {
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) {
        const int row = span.first_row + min(first + i, span.rows - 1);
        z[i] = load_four(at.layer.z, at.of(row) * kGdnDim + 4 * lane_index(), wide);
      }
    };
    at.layer.wide ? load_rows(true) : load_rows(false);
#pragma unroll
    for (int i = 0; i < kGroupRows; ++i) {
      if (first + i >= span.rows) break;
      shared.output_gates[first + i][lane_index()] = {scale.x * silu(z[i].x), scale.y * silu(z[i].y),
                                                      scale.z * silu(z[i].z), scale.w * silu(z[i].w)};
    }
  }
}

// 112 registers leave room for a GEMM's block on the same multiprocessor.
__global__ void __maxnreg__(112) gdn_decode_kernel(const __grid_constant__ GdnDecode layer, uint64_t* stamp) {
  __shared__ __align__(16) Shared shared;
  const GdnHead at{layer, static_cast<int>(blockIdx.x)};
  const int thread = threadIdx.x;
  admit_successor();
  const DecodeSpan span = load_struct(layer.step.decodes + blockIdx.y);
  const int sequences = __ldcg(&layer.step.counts->decodes), later = blockIdx.y + layer.prefetch_sequences;
  const int later_slot = __ldcg(&layer.step.decodes[min(later, layer.sequences - 1)].slot);
  if (blockIdx.y >= sequences) return;

  const Run& run = layer.step.runs[span.slot];
  const int position = __ldcg(&run.position), folded = __ldcg(&run.folded), logged = position - folded;
  // Memory would idle while blocks compute, so each fetches what one that starts later will need.
  const bool prefetches = thread == kThreads - 1 && later < sequences;
  const Run& later_run = layer.step.runs[prefetches ? later_slot : span.slot];
  const int later_logged = __ldcg(&later_run.position) - __ldcg(&later_run.folded);
  State state;
  state.load(at.state(span.slot));
  for (int i = thread; i < logged * kGdnLogFloats / 4; i += kThreads) {
    copy_async(shared_address(shared.log) + 16 * i, at.log(span.slot) + 4 * i);
  }
  Convolver convolver(at, span, position);
  const float4 norm_scale = __ldg(reinterpret_cast<const float4*>(layer.norm) + lane_index());
  const float dt_bias = __ldg(layer.dt_bias + at.head), rate = __ldg(layer.decay_rate + at.head);
  if (prefetches) prefetch_to_l2(at.state(later_slot), kGdnDim * kGdnDim * 4);
  if (prefetches && later_logged > 0) prefetch_to_l2(at.log(later_slot), later_logged * kGdnLogFloats * 4);

  if (folded == 0) state.clear();
  await_all_copies();
  __syncthreads();
  replay(state, shared, logged);
  const bool folds = gdn_folds(logged, span.rows, layer.log_entries);
  if (folds) state.store(at.state(span.slot));  // no other launch of this step reads it
  float* entries = at.log(span.slot) + (folds ? 0 : logged) * kGdnLogFloats;
  await_predecessor(stamp);

  if (thread < kConvolvers) {
    convolver.run(shared, entries);
  } else if (thread < kConvolvers + 32) {
    gate_outputs(at, span, norm_scale, shared);
  } else if (const int row = lane_index(); row < span.rows) {
    const float2 gates = at.load_gates(span.first_row + row);
    const float decay = __expf(log_decay(gates.y, dt_bias, rate));
    shared.gates[row] = {sigmoid(gates.x), decay};
    *reinterpret_cast<float4*>(entries + row * kGdnLogFloats + 2 * kGdnDim) = {decay};
  }
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < span.rows; first += kGroupRows) recur(state, shared, first, span.rows, entries);
  __syncthreads();

  for (int row = thread / 32; row < span.rows; row += kThreads / 32) {
    const float4 x = reinterpret_cast<const float4*>(shared.values[row])[lane_index()];
    const float4 y = x * fast_rsqrt(lanes_sum(dot(x, x)) / kGdnDim + layer.eps);
    const float4 gate = shared.output_gates[row][lane_index()];
    store_four(layer.output + at.of(span.first_row + row) * kGdnDim + 4 * lane_index(),
               {y.x * gate.x, y.y * gate.y, y.z * gate.z, y.w * gate.w});
  }
}

}  // namespace

void launch(const GdnDecode& layer, const Queue& queue) {
  enqueue<gdn_decode_kernel>(queue, {dim3(layer.shape.value_heads, layer.sequences), kThreads}, layer);
}

}  // namespace sluice::cuda
