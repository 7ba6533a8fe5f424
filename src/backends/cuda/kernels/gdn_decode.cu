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

template <bool kChannels>
struct Shared {
  static constexpr bool kPerChannel = kChannels;
  static constexpr int kLogFloats = gdn_log_floats(kPerChannel);

  float log[kGdnLongestLog][kLogFloats];
  Bf16 keys_and_queries[2 * kMaxRunRows][kGdnDim + 16];        // of each row in turn, not normalised
  float values[kMaxRunRows][kGdnDim + 8];                      // replaced by the outputs
  float4 output_gates[kMaxRunRows][kGdnDim / 4];               // the gate times the norm's scale
  float2 gates[kMaxRunRows];                                   // beta and the head's decay
  float4 decays[kPerChannel ? kMaxRunRows * kGdnDim / 4 : 1];  // [row][key]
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
  template <bool kShared>
  __device__ __forceinline__ void load(const float* state) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4* source = reinterpret_cast<const float4*>(state) + index(i);
      const float4 four = kShared ? *source : __ldcs(source);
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

  __device__ __forceinline__ void scale_keys(const float4* factors) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 four = factors[i / 2 * 4 + lane_index() % 4];
      at(i, 0) *= four.x, at(i, 1) *= four.y, at(i, 2) *= four.z, at(i, 3) *= four.w;
    }
  }

  // Adds four updates u k^T, of which a lane gives number t. `pair(i)` is its keys i and i + 1, which are exact in
  // tf32.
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

// Multiplies each logged key by the decays that followed it, and the state by all of them.
__device__ __forceinline__ void decay_channels(State& state, Shared<true>& shared, int logged) {
  if (const int key = threadIdx.x; key < kGdnDim) {
    float later = 1;
    for (int i = logged - 1; i >= 0; --i) {
      shared.log[i][key] = __uint_as_float(to_tf32(shared.log[i][key] * later));
      later *= shared.log[i][2 * kGdnDim + key];
    }
    shared.log[0][2 * kGdnDim + key] = later;
  }
  __syncthreads();
  state.scale_keys(reinterpret_cast<const float4*>(shared.log[0] + 2 * kGdnDim));
}

template <typename Shared>
__device__ __forceinline__ void replay(State& state, Shared& shared, int logged) {
  const int lane = lane_index();
  float decay_from = 1;  // becomes the product of the head's decays from this update on
  if constexpr (Shared::kPerChannel) {
    decay_channels(state, shared, logged);
  } else {
    if (lane < logged) decay_from = shared.log[lane][2 * kGdnDim];
#pragma unroll
    for (int distance = 1; distance < kGdnLongestLog; distance *= 2)
      decay_from *= __shfl_down_sync(kAllLanes, decay_from, distance);
    state.scale(__shfl_sync(kAllLanes, decay_from, 0));
  }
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
  template <typename Shared>
  __device__ __forceinline__ void run(Shared& shared, float* entries) {
    const int channels = layer_.shape.channels(), column = threadIdx.x % 64 * 2;
#pragma unroll 1
    for (int first = 0; first < span_.rows; first += kGroupRows) {
      uint32_t inputs[kGroupRows] = {};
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
          if (part_ == kKey)
            *reinterpret_cast<float2*>(entries + row * Shared::kLogFloats + column) = unpack_bf16(pair);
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
  float4 even_ = {}, odd_ = {};
  uint32_t past_[kGdnConvWidth - 1] = {};  // newest first
  int place_ = 0;
  bool remembers_ = false;
};

// Rows [first, first + kGroupRows) of those below `rows`, of which a lane has number t. Each row's update corrects what
// the later ones recall from the state, which advances only if `more` rows follow.
template <typename Shared>
__device__ __forceinline__ void recur(State& state, Shared& shared, int first, int rows, bool more, float* entries) {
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
    *reinterpret_cast<float2*>(entries + row * Shared::kLogFloats + kGdnDim + lane_value()) = u;
  }
  if (!more) return;
  state.scale(decay_of_all);
  state.add({u.x * decay_after, u.y * decay_after}, [&](int key) {
    return unpack_bf16(*reinterpret_cast<const uint32_t*>(&shared.keys_and_queries[2 * row][key]));
  });
}

// By one warp.
template <typename Shared>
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
      shared.output_gates[first + i][lane_index()] = output_gate(at.layer, scale, z[i]);
    }
  }
}

// By one warp, with four channels in each lane.
__device__ __forceinline__ void gate_channels(const GdnHead& at, const DecodeSpan& span, float rate,
                                              Shared<true>& shared, float* entries) {
  const int lane = lane_index();
  const float4 bias = __ldg(reinterpret_cast<const float4*>(at.layer.dt_bias + at.head * kGdnDim) + lane);
  const float beta = at.load_beta(span.first_row + min(lane, span.rows - 1));
#pragma unroll 1
  for (int row = 0; row < span.rows; ++row, entries += shared.kLogFloats) {
    const float4 a = load_four(at.channel_gates(span.first_row + row) + 4 * lane);
    const float4 decays{__expf(log_decay(a.x, bias.x, rate)), __expf(log_decay(a.y, bias.y, rate)),
                        __expf(log_decay(a.z, bias.z, rate)), __expf(log_decay(a.w, bias.w, rate))};
    shared.decays[row * kGdnDim / 4 + lane] = reinterpret_cast<float4*>(entries + 2 * kGdnDim)[lane] = decays;
  }
  if (lane < span.rows) shared.gates[lane] = {beta, 1};
}

// One head of one sequence.
struct Item {
  DecodeSpan span;
  int head;
  int position, folded;

  __device__ __forceinline__ int logged() const { return position - folded; }
};

__device__ __forceinline__ Item find_item(const GdnDecode& layer, const DecodeSpan& span, int head) {
  const Run& run = layer.step.runs[span.slot];
  return {span, head, __ldcg(&run.position), __ldcg(&run.folded)};
}

template <typename Shared>
__device__ __forceinline__ void request_log(const GdnDecode& layer, const Item& item, Shared& shared) {
  const float* log = GdnHead{layer, item.head}.log(item.span.slot, Shared::kPerChannel);
#pragma unroll 1
  for (int i = fresh_thread_index(); i < item.logged() * Shared::kLogFloats / 4; i += kThreads)
    copy_async(shared_address(shared.log) + 16 * i, log + 4 * i);
}

// Takes an item whose log has been requested. `source` loads its checkpoint, and hears when that and the log are used
// up.
template <typename Shared, typename Source>
__device__ __forceinline__ void decode(const GdnDecode& layer, const Item& item, Shared& shared, Source& source,
                                       uint64_t* stamp) {
  const GdnHead at{layer, item.head};
  const DecodeSpan& span = item.span;
  const int thread = threadIdx.x;
  Convolver convolver(at, span, item.position);
  const float4 norm_scale = __ldg(reinterpret_cast<const float4*>(layer.norm) + lane_index());
  const float dt_bias = __ldg(layer.dt_bias + at.head), rate = __ldg(layer.decay_rate + at.head);
  State state;
  source.load(state);
  if (item.folded == 0) state.clear();
  await_all_copies();
  __syncthreads();
  source.state_taken();
  replay(state, shared, item.logged());
  const bool folds = gdn_folds(item.logged(), span.rows, layer.log_entries);
  if (folds) state.store(at.state(span.slot));  // no other launch of this step reads it
  float* entries = at.log(span.slot, Shared::kPerChannel) + (folds ? 0 : item.logged()) * Shared::kLogFloats;
  if (stamp) await_predecessor(stamp);

  if (thread < kConvolvers) {
    convolver.run(shared, entries);
  } else if (thread < kConvolvers + 32) {
    gate_outputs(at, span, norm_scale, shared);
  } else if constexpr (Shared::kPerChannel) {
    gate_channels(at, span, rate, shared, entries);
  } else if (const int row = lane_index(); row < span.rows) {
    const float2 gates = at.load_gates(span.first_row + row);
    const float decay = __expf(log_decay(gates.y, dt_bias, rate));
    shared.gates[row] = {sigmoid(gates.x), decay};
    *reinterpret_cast<float4*>(entries + row * Shared::kLogFloats + 2 * kGdnDim) = {decay};
  }
  __syncthreads();
  source.log_taken();
  if constexpr (Shared::kPerChannel) {
    // The channels' decays do not factor out of a product of keys, so rows go one at a time.
#pragma unroll 1
    for (int row = 0; row < span.rows; ++row) {
      state.scale_keys(shared.decays + row * kGdnDim / 4);
      recur(state, shared, row, row + 1, row + 1 < span.rows, entries);
    }
  } else {
#pragma unroll 1
    for (int first = 0; first < span.rows; first += kGroupRows)
      recur(state, shared, first, span.rows, first + kGroupRows < span.rows, entries);
  }
  __syncthreads();

  for (int row = thread / 32; row < span.rows; row += kThreads / 32) {
    const float4 x = reinterpret_cast<const float4*>(shared.values[row])[lane_index()];
    const float4 y = x * fast_rsqrt(lanes_sum(dot(x, x)) / kGdnDim + layer.eps);
    const float4 gate = shared.output_gates[row][lane_index()];
    store_four(layer.output + at.of(span.first_row + row) * kGdnDim + 4 * lane_index(),
               {y.x * gate.x, y.y * gate.y, y.z * gate.z, y.w * gate.w});
  }
}

struct DirectSource {
  const float* checkpoint;

  __device__ __forceinline__ void load(State& state) const { state.load<false>(checkpoint); }
  __device__ __forceinline__ void state_taken() const {}
  __device__ __forceinline__ void log_taken() const {}
};

// A block for each item. 112 registers leave room for a GEMM's block on the same multiprocessor.
template <typename Shared>
__global__ void __maxnreg__(112) gdn_decode_kernel(const __grid_constant__ GdnDecode layer, uint64_t* stamp) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  admit_successor();
  const DecodeSpan span = load_struct(layer.step.decodes + blockIdx.y);
  if (blockIdx.y >= __ldcg(&layer.step.counts->decodes)) return;
  const Item item = find_item(layer, span, blockIdx.x);
  request_log(layer, item, shared);
  DirectSource source{GdnHead{layer, item.head}.state(item.span.slot)};
  decode(layer, item, shared, source, stamp);
}

struct StreamShared {
  float checkpoint[kGdnDim * kGdnDim];
  Shared<false> rest;
  uint64_t landed;
  Item items[kGdnMostItems];
};

// Fetches the block's next item while it works on one, since memory would otherwise idle meanwhile.
struct StreamSource {
  const GdnDecode& layer;
  StreamShared& shared;
  int count;
  int next = 0;

  __device__ __forceinline__ Barrier landed() const { return {shared_address(&shared.landed)}; }

  __device__ __forceinline__ void load(State& state) const {
    landed().await((next - 1) % 2);
    state.load<true>(shared.checkpoint);
  }

  __device__ __forceinline__ void state_taken() const {
    if (threadIdx.x != kThreads - 1 || next >= count) return;
    const Item& item = shared.items[next];
    landed().expect(sizeof shared.checkpoint);
    copy_bulk_once(shared_address(shared.checkpoint), GdnHead{layer, item.head}.state(item.span.slot),
                   sizeof shared.checkpoint, landed());
  }

  __device__ __forceinline__ void log_taken() const {
    if (next < count) request_log(layer, shared.items[next], shared.rest);
  }
};

// Blocks that stay, for a batch of more items than fit the GPU at once. It needs Hopper's bulk copies.
__global__ void __maxnreg__(128) gdn_stream_kernel(const __grid_constant__ GdnDecode layer, uint64_t* stamp) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<StreamShared*>(memory);
  admit_successor();
  const int heads = layer.shape.value_heads, all = __ldcg(&layer.step.counts->decodes) * heads;
  if (blockIdx.x >= all) return;
  StreamSource source{layer, shared, static_cast<int>(ceil_div(all - blockIdx.x, gridDim.x))};
  if (const int index = blockIdx.x + threadIdx.x * gridDim.x; index < all)
    shared.items[threadIdx.x] = find_item(layer, load_struct(layer.step.decodes + index / heads), index % heads);
  if (threadIdx.x == kThreads - 1) {
    source.landed().initialise(1);
    GroupCore::see_shared_writes();
  }
  __syncthreads();
  source.state_taken();
  source.log_taken();
  while (source.next < source.count) {
    const Item& item = shared.items[source.next++];
    decode(layer, item, shared.rest, source, source.next == 1 ? stamp : nullptr);
  }
}

}  // namespace

void launch(const GdnDecode& layer, const Queue& queue) {
  if (layer.streaming_blocks > 0)
    return enqueue<gdn_stream_kernel>(queue, {dim3(layer.streaming_blocks), kThreads, sizeof(StreamShared)}, layer);
  dispatch<false, true>(layer.channel_gates != nullptr, [&](auto per_channel) {
    using Memory = Shared<per_channel.value>;
    enqueue<gdn_decode_kernel<Memory>>(
        queue, {dim3(layer.shape.value_heads, layer.sequences), kThreads, sizeof(Memory)}, layer);
  });
}

}  // namespace sluice::cuda
