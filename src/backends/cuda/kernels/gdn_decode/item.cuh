#pragma once

#include "backends/cuda/kernels/gdn_decode/state.cuh"

// The gated delta net for a sequence that decodes, from the packed projections to the gated norm. A block holds one
// head's state in registers, and rebuilds it from the checkpoint and the log while the projection is still running
// (ReplaySSM, Dao AI Lab, 2026). New rows only append to the log, so rejecting a draft undoes nothing, and the
// checkpoint is written only when the log has no room for them.
namespace sluice::cuda::gdn_decode {

constexpr int kThreads = 256;
constexpr int kConvolvers = 3 * kGdnDim / 2;  // threads, of two channels each
constexpr int kGroupRows = 4;                 // whose keys and queries fill the narrow side of one product

template <bool kChannels>
struct Shared {
  static constexpr bool kPerChannel = kChannels;
  static constexpr int kLogFloats = gdn_log_floats(kPerChannel);

  float log[kGdnLongestLog][kLogFloats];
  Bf16 keys_and_queries[2 * kMaxRunRows][kGdnDim + 16];  // of each row in turn, not normalised
  float values[kMaxRunRows][kGdnDim + 8];                // replaced by the outputs
  float4 output_gates[kMaxRunRows][kGdnDim / 4];         // the gate times the norm's scale
  float4 norm_scale[kGdnDim / 4];
  float2 gates[kMaxRunRows];                                   // beta and the head's decay
  float4 decays[kPerChannel ? kMaxRunRows * kGdnDim / 4 : 1];  // [row][key]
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

// `decay` multiplies the checkpoint by a factor, and may only then load it.
template <typename Shared, typename Decay>
__device__ __forceinline__ void replay(State& state, Shared& shared, int logged, Decay decay) {
  const int lane = lane_index();
  float decay_from = 1;  // becomes the product of the head's decays from this update on
  if constexpr (Shared::kPerChannel) {
    decay_channels(state, shared, logged);
  } else {
    if (lane < logged) decay_from = shared.log[lane][2 * kGdnDim];
#pragma unroll
    for (int distance = 1; distance < kGdnLongestLog; distance *= 2)
      decay_from *= __shfl_down_sync(kAllLanes, decay_from, distance);
    decay(__shfl_sync(kAllLanes, decay_from, 0));
  }
#pragma unroll 1
  for (int first = 0; first < logged; first += 4) {
    const int index = first + lane % 4;
    const float* entry = shared.log[min(index, logged - 1)];
    const float later = __shfl_sync(kAllLanes, decay_from, index + 1), weight = index < logged ? later : 0;
    const float2 u = *reinterpret_cast<const float2*>(entry + kGdnDim + lane_value());
    state.add({u.x * weight, u.y * weight}, [&](int key) { return *reinterpret_cast<const float2*>(entry + key); });
  }
}

// Two channels of the convolution.
class Convolver {
 public:
  __device__ __forceinline__ Convolver(const GdnHead& at, const DecodeSpan& span, int position)
      : layer_(at.layer),
        span_(span),
        part_(fresh_thread_index() / 64),
        channel_(at.channel(part_) + threadIdx.x % 64 * 2) {
    if (threadIdx.x >= kConvolvers) return;
    even_ = __ldg(reinterpret_cast<const float4*>(layer_.conv) + channel_);
    odd_ = __ldg(reinterpret_cast<const float4*>(layer_.conv) + channel_ + 1);
    place_ = position % layer_.history_rows;
#pragma unroll
    for (int age = 1; age < kGdnConvWidth; ++age) {
      const int place = place_ - age + (place_ < age ? layer_.history_rows.value() : 0);
      past_[age - 1] = position >= age ? load_pair(history_at(layer_, span.slot, place) + channel_) : 0;
    }
    remembers_ = part_ == kValue || at.head % layer_.heads_per_key == 0;
  }

  // By one warp, for an item that comes later.
  static __device__ __forceinline__ void prefetch(const GdnHead& at, int slot, int position) {
    const int line = lane_index() % 2, part = lane_index() / 2 % 3, age = 1 + lane_index() / 6;
    if (age < kGdnConvWidth && age <= position)
      prefetch_line(history_row(at.layer, slot, position - age) + at.channel(part) + 64 * line);
  }

  // A warp's inputs land where its outputs will be.
  template <typename Shared>
  __device__ __forceinline__ void request(Shared& shared) const {
    const Bf16* first = layer_.qkv + channel_ - 2 * lane_index() + lane_index() % 8 * 8;
#pragma unroll 1
    for (int row = lane_index() / 8; row < span_.rows; row += 4) {
      copy_async(warp_place(shared, row) + lane_index() % 8 * 16,
                 first + int64_t{span_.first_row + row} * layer_.shape.channels());
    }
  }

  // Fills in the rows' queries, keys and values, and the keys of their entries in the log.
  template <typename Shared>
  __device__ __forceinline__ void run(Shared& shared, float* entries) {
#pragma unroll 1
    for (int row = 0; row < span_.rows; ++row) {
      const uint32_t place = warp_place(shared, row);
      const float2 x = next(at_shared<uint32_t>(place)[lane_index()]);
      __syncwarp();
      if (part_ == kValue) {
        at_shared<float2>(place)[lane_index()] = x;
      } else {
        const uint32_t pair = at_shared<uint32_t>(place)[lane_index()] = pack_bf16(x.x, x.y);
        if (part_ == kKey)
          reinterpret_cast<float2*>(entries + row * Shared::kLogFloats)[threadIdx.x % 64] = unpack_bf16(pair);
      }
    }
  }

 private:
  template <typename Shared>
  __device__ __forceinline__ uint32_t warp_place(Shared& shared, int row) const {
    const int column = threadIdx.x / 32 % 2 * 64;
    return part_ == kValue ? shared_address(&shared.values[row][column])
                           : shared_address(&shared.keys_and_queries[2 * row + (part_ == kQuery)][column]);
  }

  __device__ __forceinline__ float2 next(uint32_t input) {
    const float2 a = unpack_bf16(past_[2]), b = unpack_bf16(past_[1]), c = unpack_bf16(past_[0]);
    const float2 d = unpack_bf16(input);
    past_[2] = past_[1], past_[1] = past_[0], past_[0] = input;
    if (remembers_) *reinterpret_cast<uint32_t*>(history_at(layer_, span_.slot, place_) + channel_) = input;
    place_ = place_ + 1 == layer_.history_rows.value() ? 0 : place_ + 1;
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

// These two are for one warp. A row's z lands where its gates will be.
template <typename Shared>
__device__ __forceinline__ void request_z(const GdnHead& at, const DecodeSpan& span, Shared& shared) {
  const int row_bytes = kGdnDim * (at.layer.wide ? 4 : 2), byte = 16 * lane_index();
#pragma unroll 1
  for (int row = 0; row < span.rows && byte < row_bytes; ++row)
    copy_async(shared_address(shared.output_gates[row]) + byte,
               at.layer.z + at.of(span.first_row + row) * row_bytes + byte);
}

template <typename Shared>
__device__ __forceinline__ void gate_outputs(const GdnLayer& layer, int rows, Shared& shared) {
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    float4* gates = shared.output_gates[row];
    const float4 z = layer.wide ? gates[lane_index()] : unpack_bf16(reinterpret_cast<uint2*>(gates)[lane_index()]);
    __syncwarp();
    gates[lane_index()] = output_gate(layer, shared.norm_scale[lane_index()], z);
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

struct Sequence {
  DecodeSpan span;
  int position, folded;

  __device__ __forceinline__ int logged() const { return position - folded; }
};

// Past the step's last it has no rows.
__device__ __forceinline__ Sequence look_up(const GdnDecode& layer, int index) {
  const DecodeSpan span = load_struct(layer.step.decodes + min(index, layer.sequences - 1));
  if (index >= __ldcg(&layer.step.counts->decodes)) return {};
  const Run& run = layer.step.runs[span.slot];
  return {span, __ldcg(&run.position), __ldcg(&run.folded)};
}

// One head of one sequence.
struct Item : Sequence {
  int head;
};

template <typename Shared>
__device__ __forceinline__ void request_log(const GdnDecode& layer, const Item& item, Shared& shared) {
  const float* log = GdnHead{layer, item.head}.log(item.span.slot, Shared::kPerChannel);
#pragma unroll 1
  for (int i = fresh_thread_index(); i < item.logged() * Shared::kLogFloats / 4; i += kThreads)
    copy_async(shared_address(shared.log) + 16 * i, log + 4 * i);
}

template <typename Shared>
__device__ __forceinline__ void request_norm_scale(const GdnDecode& layer, Shared& shared) {
  if (threadIdx.x < kGdnDim / 4)
    copy_async(shared_address(shared.norm_scale + threadIdx.x), layer.norm + 4 * threadIdx.x);
}

// Takes an item whose log has been requested. A Source that kStreams brings the checkpoint when it is to `decay`.
// Only a block's first item must wait for the projection; the inputs of later ones arrive while their state is rebuilt.
template <typename Shared, typename Source>
__device__ __forceinline__ void decode(const GdnDecode& layer, const Item& item, Shared& shared, Source& source,
                                       uint64_t* stamp) {
  const GdnHead at{layer, item.head};
  const DecodeSpan& span = item.span;
  const int thread = fresh_thread_index();
  Convolver convolver(at, span, item.position);
  const float dt_bias = __ldg(layer.dt_bias + at.head), rate = __ldg(layer.decay_rate + at.head);
  State state;
  if constexpr (!Source::kStreams) item.folded == 0 ? state.clear() : state.load(at.state(span.slot));
  await_all_copies();
  __syncthreads();
  Bf16 raw_gates[2] = {};
  const auto request_inputs = [&] {
    if (thread < kConvolvers) {
      convolver.request(shared);
    } else if (thread < kConvolvers + 32) {
      request_z(at, span, shared);
    } else if (!Shared::kPerChannel && lane_index() < span.rows) {
      const Bf16* gates = at.gates(span.first_row + lane_index());
      raw_gates[0] = __ldcg(gates), raw_gates[1] = __ldcg(gates + layer.shape.value_heads);
    }
  };
  if (!source.at_first()) request_inputs();
  replay(state, shared, item.logged(), [&](float factor) { source.decay(state, item, factor); });
  const bool folds = gdn_folds(item.logged(), span.rows, layer.log_entries);
  if (folds) state.store(at.state(span.slot));  // no other launch of this step reads it
  float* entries = at.log(span.slot, Shared::kPerChannel) + (folds ? 0 : item.logged()) * Shared::kLogFloats;
  if (source.at_first()) await_predecessor(stamp), request_inputs();

  await_all_copies();
  __syncwarp();
  if (thread < kConvolvers) {
    convolver.run(shared, entries);
  } else if (thread < kConvolvers + 32) {
    gate_outputs(layer, span.rows, shared);
  } else if constexpr (Shared::kPerChannel) {
    gate_channels(at, span, rate, shared, entries);
  } else if (const int row = lane_index(); row < span.rows) {
    const float decay = __expf(log_decay(from_bf16(raw_gates[1]), dt_bias, rate));
    shared.gates[row] = {sigmoid(from_bf16(raw_gates[0])), decay};
    *reinterpret_cast<float4*>(entries + row * Shared::kLogFloats + 2 * kGdnDim) = {decay};
  }
  __syncthreads();
  if constexpr (Source::kStreams) source.log_taken();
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

}  // namespace sluice::cuda::gdn_decode
