#pragma once

#include <cstdint>

namespace sluice {

// f(x). A gated unit computes f(gate) * up, unless it says otherwise here.
enum class Activation : uint8_t {
  none,
  silu,       // x * sigmoid(x)
  gelu,       // x / 2 * (1 + erf(x / sqrt(2)))
  gelu_tanh,  // x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))
  relu,
  relu2,  // relu(x)^2
  tanh,
  // Only in the gated experts of a Moe (gpt-oss). With g = min(gate, kSwigluLimit):
  //   g * sigmoid(kSwigluSlope * g) * (1 + clamp(up, -kSwigluLimit, kSwigluLimit))
  clamped_swiglu,
};

constexpr float kSwigluLimit = 7;
constexpr float kSwigluSlope = 1.702F;

}  // namespace sluice
