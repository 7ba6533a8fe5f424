#include "backends/cuda/kernels/gdn.cuh"

// One row of the gated delta net, from the packed projections to the gated norm. A block holds one head's state in
// registers. It rebuilds the state from the checkpoint and the log while the projection is still running, and then
// appends to the log, writing the checkpoint only once in kGdnFoldPeriod rows (ReplaySSM, Dao AI Lab, 2026).
namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;

// A thread has four values' rows of the state, and of each, four runs of four keys. Eight lanes cover all keys.
struct StateShare {
  float4 s[4][4];

  static __device__ __forceinline__ int value(int r) { return threadIdx.x / 8 * 4 + r; }
  static __device__ __forceinline__ int run(int i) { return 8 * i + threadIdx.x % 8; }
  static __device__ __forceinline__ int index(int e) { return value(e / 4) * kGdnDim / 4 + run(e % 4); }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (int e = 0; e < 16; ++e) s[e / 4][e % 4] = s[e / 4][e % 4] * factor;
  }

  // s += u k^T
  __device__ __forceinline__ void add(float4 u, const float* k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 keys = reinterpret_cast<const float4*>(k)[run(i)];
      accumulate(s[0][i], u.x, keys);
      accumulate(s[1][i], u.y, keys);
      accumulate(s[2][i], u.z, keys);
      accumulate(s[3][i], u.w, keys);
    }
  }

  __device__ __forceinline__ float4 times(float4 run_values, int i) const {
    return {dot(s[0][i], run_values), dot(s[1][i], run_values), dot(s[2][i], run_values), dot(s[3][i], run_values)};
  }
};

__device__ __forceinline__ float4 sum_over_keys(float4 x) {
  return {lanes_sum<1, 8>(x.x), lanes_sum<1, 8>(x.y), lanes_sum<1, 8>(x.z), lanes_sum<1, 8>(x.w)};
}

// 112 registers leave room for a GEMM's block on the same multiprocessor.
__global__ void __maxnreg__(112) gdn_decode_kernel(const __grid_constant__ GdnDecode layer, uint64_t* stamp) {
  __shared__ __align__(16) float log[kGdnFoldPeriod - 1][kGdnLogFloats];
  __shared__ __align__(16) float qkv[3][kGdnDim];
  __shared__ __align__(16) float outputs[kGdnDim];
  __shared__ float step_gates[2];  // beta and the decay
  const GdnHead at{layer, static_cast<int>(blockIdx.x)};
  const int index = blockIdx.y, thread = threadIdx.x;
  admit_successor();
  const Row row = load_struct(layer.step.rows + index);
  const int rows = __ldcg(&layer.step.counts->decode_rows);
  if (index >= rows) return;

  const int logged = row.position - row.folded;
  for (int i = thread; i < logged * kGdnLogFloats / 4; i += kThreads) {
    copy_async(shared_address(log) + 16 * i, at.log(row.slot) + 4 * i);
  }
  float4* checkpoint = reinterpret_cast<float4*>(at.state(row.slot));
  StateShare state;
#pragma unroll
  for (int e = 0; e < 16; ++e) state.s[e / 4][e % 4] = row.folded > 0 ? __ldcs(checkpoint + state.index(e)) : float4{};

  // Memory would idle while blocks compute, so each fetches the state of one that starts later.
  if (const int later = index + layer.prefetch_rows;
      thread == kThreads - 1 && later < rows && layer.prefetch_rows > 0) {
    const Row other = load_struct(layer.step.rows + later);
    prefetch_to_l2(at.state(other.slot), kGdnDim * kGdnDim * 4);
    if (other.position > other.folded)
      prefetch_to_l2(at.log(other.slot), (other.position - other.folded) * kGdnLogFloats * 4);
  }

  // Each of 192 threads convolves two channels. All but the newest tap can be summed now.
  const bool convolves = thread < 3 * kGdnDim / 2;
  const int part = thread / 64, channel = at.channel(part) + thread % 64 * 2;
  float2 earlier = {}, newest_taps = {};
  if (convolves) {
    const float4 even = __ldg(reinterpret_cast<const float4*>(layer.conv) + channel);
    const float4 odd = __ldg(reinterpret_cast<const float4*>(layer.conv) + channel + 1);
    const auto past = [&](int age) {
      return unpack_bf16(row.position >= age ? load_pair(history_row(layer, row.slot, row.position - age) + channel)
                                             : 0U);
    };
    const float2 x3 = past(3), x2 = past(2), x1 = past(1);
    earlier = {even.x * x3.x + even.y * x2.x + even.z * x1.x, odd.x * x3.y + odd.y * x2.y + odd.z * x1.y};
    newest_taps = {even.w, odd.w};
  }
  const float norm_scale = __ldg(layer.norm + thread % kGdnDim);
  const float dt_bias = __ldg(layer.dt_bias + at.head), rate = __ldg(layer.decay_rate + at.head);

  await_all_copies();
  __syncthreads();
  float decay_since = 1;
  for (int j = 0; j < logged; ++j) decay_since *= log[j][2 * kGdnDim];
  state.scale(decay_since);
  decay_since = 1;
  for (int j = logged - 1; j >= 0; --j) {
    state.add(reinterpret_cast<const float4*>(log[j] + kGdnDim)[thread / 8] * decay_since, log[j]);
    decay_since *= log[j][2 * kGdnDim];
  }
  await_predecessor(stamp);

  const int64_t output_index = at.of(index) * kGdnDim + thread % kGdnDim;
  const float z = load(layer.z, output_index, layer.wide);
  if (convolves) {
    const uint32_t input = load_pair(layer.qkv + int64_t{index} * layer.shape.channels() + channel);
    const float2 x = unpack_bf16(input);
    reinterpret_cast<float2*>(qkv)[thread] = {silu(earlier.x + newest_taps.x * x.x),
                                              silu(earlier.y + newest_taps.y * x.y)};
    if (part == kValue || at.head % (layer.shape.value_heads / layer.shape.key_heads) == 0) {
      *reinterpret_cast<uint32_t*>(history_row(layer, row.slot, row.position) + channel) = input;
    }
  } else if (thread == kThreads - 1) {
    const float2 gates = at.load_gates(index);
    step_gates[0] = sigmoid(gates.x);
    step_gates[1] = __expf(log_decay(gates.y, dt_bias, rate));
  }
  __syncthreads();

  // With q and k still unnormalised: u = beta (v - decay S k), and the output is decay S q + (k . q) u.
  float4 sk = {}, sq = {}, products = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 q = reinterpret_cast<const float4*>(qkv[kQuery])[state.run(i)];
    const float4 k = reinterpret_cast<const float4*>(qkv[kKey])[state.run(i)];
    accumulate(sk, 1, state.times(k, i));
    accumulate(sq, 1, state.times(q, i));
    accumulate(products, 1, {dot(q, q), dot(k, k), dot(q, k), 0});
  }
  sk = sum_over_keys(sk), sq = sum_over_keys(sq), products = sum_over_keys(products);
  const float q_factor = rsqrtf(products.x + kGdnNormEps) * kGdnQueryScale, k_factor = rsqrtf(products.y + kGdnNormEps);
  const float beta = step_gates[0], decay = step_gates[1];
  float4 u = reinterpret_cast<const float4*>(qkv[kValue])[thread / 8];
  accumulate(u, -decay * k_factor, sk);
  u = u * (beta * k_factor);  // so that the update is u times the unnormalised k
  float4 output = sq * decay;
  accumulate(output, products.z, u);
  if (thread % 8 == 0) reinterpret_cast<float4*>(outputs)[thread / 8] = output * q_factor;
  __syncthreads();

  if (thread < kGdnDim) {
    const float4 four = reinterpret_cast<const float4*>(outputs)[lane_index()];
    const float factor = rsqrtf(lanes_sum(dot(four, four)) / kGdnDim + layer.eps);
    layer.output[output_index] = narrow(outputs[thread] * factor * norm_scale * silu(z));
  }

  if ((row.position + 1) % kGdnFoldPeriod == 0) {
    state.scale(decay);
    state.add(u, qkv[kKey]);
#pragma unroll
    for (int e = 0; e < 16; ++e) __stcs(checkpoint + state.index(e), state.s[e / 4][e % 4]);
  } else {
    float* entry = at.log(row.slot) + logged * kGdnLogFloats;
    if (thread < kGdnDim) entry[thread] = qkv[kKey][thread];
    if (thread % 8 == 0) reinterpret_cast<float4*>(entry + kGdnDim)[thread / 8] = u;
    if (thread == 0) *reinterpret_cast<float4*>(entry + 2 * kGdnDim) = {decay};
  }
}

}  // namespace

void launch(const GdnDecode& layer, const Queue& queue) {
  enqueue<gdn_decode_kernel>(queue, {dim3(layer.shape.value_heads, layer.rows), kThreads}, layer);
}

}  // namespace sluice::cuda
