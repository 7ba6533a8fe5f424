#pragma once

#include "backends/cuda/kernels/primitives.cuh"
#include "runtime/activation.h"

namespace sluice::cuda {

// A soft cap on logits would magnify the error of rough_tanh.
__device__ __forceinline__ float fast_tanh(float x) { return 2 * sigmoid(2 * x) - 1; }

__device__ __forceinline__ float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::silu: return silu(x);
    case Activation::gelu: return x * 0.5F * (1 + erff(x * 0.70710678F));
    case Activation::gelu_tanh: return x * sigmoid(1.59576912F * (x + 0.044715F * x * x * x));
    case Activation::relu: return fmaxf(x, 0);
    case Activation::relu2: return x * fmaxf(x, 0);
    case Activation::tanh: return fast_tanh(x);
    default: return x;
  }
}

__device__ __forceinline__ float activate(Activation activation, float gate, float up) {
  if (activation == Activation::silu) return silu(gate) * up;
  if (activation != Activation::clamped_swiglu) return activate(activation, gate) * up;
  gate = fminf(gate, kSwigluLimit);
  return gate * sigmoid(kSwigluSlope * gate) * (1 + fminf(fmaxf(up, -kSwigluLimit), kSwigluLimit));
}

}  // namespace sluice::cuda
