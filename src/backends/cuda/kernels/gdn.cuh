#pragma once

#include "backends/cuda/kernels/fours.cuh"
#include "backends/cuda/kernels/gdn.h"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/tensor_core.cuh"

// What the decode and prefill kernels of the gated delta net share.
namespace sluice::cuda {

constexpr float kGdnNormEps = 1e-6F;
constexpr float kGdnQueryScale = 0.08838834765F;  // 1 / sqrt(kGdnDim)

enum GdnPart { kQuery, kKey, kValue };

// Where things lie for one value head.
struct GdnHead {
  const GdnLayer& layer;
  int head;

  __device__ int channel(int part) const {
    return (part * layer.shape.key_heads + (part == kValue ? head : head / layer.heads_per_key)) * kGdnDim;
  }

  // The index of this head among those of a slot, a row or a chunk.
  __device__ int64_t of(int owner) const { return int64_t{owner} * layer.shape.value_heads + head; }

  __device__ float* state(int slot) const { return layer.states + of(slot) * kGdnDim * kGdnDim; }

  __device__ float* log(int slot, bool per_channel) const {
    return layer.logs + of(slot) * layer.log_entries * gdn_log_floats(per_channel);
  }

  // Its beta's, with its decay's after those of all heads.
  __device__ const Bf16* gates(int row) const { return layer.gates + int64_t{row} * layer.gates_stride + head; }

  __device__ float load_beta(int row) const { return sigmoid(load(gates(row))); }

  __device__ const Bf16* channel_gates(int row) const { return layer.channel_gates + of(row) * kGdnDim; }

  __device__ float2 load_gates(int row) const { return {load(gates(row)), load(gates(row) + layer.shape.value_heads)}; }
};

__device__ __forceinline__ float log_decay(float a, float dt_bias, float rate) {
  const float x = a + dt_bias;
  return -rate * (x > 20 ? x : log1pf(__expf(x)));
}

// What the normalised output is multiplied by. KDA's gate is a plain sigmoid.
__device__ __forceinline__ float4 output_gate(const GdnLayer& layer, float4 scale, float4 z) {
  return scale * each_of(z, [&](float x) { return sigmoid(x) * (layer.channel_gates ? 1 : x); });
}

__device__ __forceinline__ Bf16* history_at(const GdnLayer& layer, int slot, int place) {
  return layer.history + (int64_t{slot} * layer.history_rows.value() + place) * layer.shape.channels();
}

__device__ __forceinline__ Bf16* history_row(const GdnLayer& layer, int slot, int position) {
  return history_at(layer, slot, position % layer.history_rows);
}

}  // namespace sluice::cuda
