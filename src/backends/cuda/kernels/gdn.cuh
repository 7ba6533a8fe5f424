#pragma once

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
    const GdnShape& shape = layer.shape;
    return (part * shape.key_heads + (part == kValue ? head : head / (shape.value_heads / shape.key_heads))) * kGdnDim;
  }

  // The index of this head among those of a slot, a row or a chunk.
  __device__ int64_t of(int owner) const { return int64_t{owner} * layer.shape.value_heads + head; }

  __device__ float* state(int slot) const { return layer.states + of(slot) * kGdnDim * kGdnDim; }
  __device__ float* log(int slot) const { return layer.logs + of(slot) * layer.log_entries * kGdnLogFloats; }

  __device__ float2 load_gates(int row) const {
    const Bf16* b = layer.gates + int64_t{row} * layer.gates_stride + head;
    return {load(b), load(b + layer.shape.value_heads)};
  }
};

__device__ __forceinline__ float log_decay(float a, float dt_bias, float rate) {
  const float x = a + dt_bias;
  return -rate * (x > 20 ? x : log1pf(__expf(x)));
}

__device__ __forceinline__ Bf16* history_at(const GdnLayer& layer, int slot, int place) {
  return layer.history + (int64_t{slot} * layer.history_rows + place) * layer.shape.channels();
}

__device__ __forceinline__ Bf16* history_row(const GdnLayer& layer, int slot, int position) {
  return history_at(layer, slot, position % layer.history_rows);
}

}  // namespace sluice::cuda
