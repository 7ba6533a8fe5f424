#pragma once

#include "backends/cuda/kernels/fours.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/mamba.h"
#include "backends/cuda/kernels/tensor_core.cuh"

// What the decode and prefill kernels of Mamba-2 share.
namespace sluice::cuda {

// Where things lie for one value head.
struct MambaHead {
  const Mamba& layer;
  int head;

  __device__ const Bf16* convolved(int row) const { return layer.convolved + int64_t{row} * layer.shape.channels(); }

  __device__ const Bf16* query(int row) const {
    return convolved(row) + head / (layer.shape.value_heads / layer.shape.key_heads) * layer.shape.key_dim;
  }

  __device__ const Bf16* key(int row) const { return query(row) + layer.shape.key_heads * layer.shape.key_dim; }

  __device__ const Bf16* value(int row) const {
    return convolved(row) + 2 * layer.shape.key_heads * layer.shape.key_dim + head * layer.shape.value_dim;
  }

  __device__ int64_t of(int slot) const { return int64_t{slot} * layer.shape.value_heads + head; }
  __device__ float* state(int slot) const {
    return layer.states + of(slot) * layer.shape.value_dim * layer.shape.key_dim;
  }
  __device__ float* log(int slot) const { return layer.logs + of(slot) * layer.log_entries * layer.shape.log_floats(); }

  // The row's t.
  __device__ float step(int row) const {
    const float x = load(layer.gates.data, int64_t{row} * layer.gates.stride + head, layer.gates.wide) +
                    __ldg(layer.dt_bias + head);
    return x > 20 ? x : log1pf(__expf(x));
  }

  __device__ float log2_decay(float step) const { return -kLog2E * __ldg(layer.decay_rate + head) * step; }

  __device__ void store(int row, int value, float output) const {
    const int64_t index = int64_t{row} * layer.output.stride + head * layer.shape.value_dim + value;
    if (layer.output.wide) {
      reinterpret_cast<float*>(layer.output.data)[index] = output;
    } else {
      reinterpret_cast<Bf16*>(layer.output.data)[index] = narrow(output);
    }
  }
};

void launch_mamba_scan(const Mamba& layer, const Queue& queue);

}  // namespace sluice::cuda
