#pragma once

#include "backends/cuda/kernels/rows.h"

// Mamba-2, in the terms of op::GatedDelta. Like the delta net's, its state is a checkpoint and a log of updates.
namespace sluice::cuda {

constexpr int kMambaConvWidth = 4;
constexpr int kMaxMambaKeyDim = 256;

struct MambaShape {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;  // both dimensions are multiples of 8
  int value_dim = 0;

  constexpr int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }

  // An update: k, then v times its step, then its decay.
  constexpr int log_floats() const { return key_dim + value_dim + 4; }
};

struct Mamba {
  enum class Pass : uint8_t { convolve, recur };

  Pass pass = Pass::convolve;
  bool decodes = false;  // it takes the sequences that do, or the others
  int sequences = 0;     // that decode, at most
  StepView step;
  MambaShape shape;
  const Bf16* qkv = nullptr;
  Bf16* convolved = nullptr;
  RowArray gates, output;

  const float* conv = nullptr;
  const float* conv_bias = nullptr;
  const float* decay_rate = nullptr;
  const float* dt_bias = nullptr;
  const float* skip = nullptr;

  int history_rows = 0;
  int log_entries = 0;
  Bf16* history = nullptr;  // [slot][position % history_rows][channel], before the convolution
  float* states = nullptr;  // [slot][head][value][key]
  float* logs = nullptr;    // [slot][head][log_entries][log_floats]
};

void launch(const Mamba& arguments, const Queue& queue);

}  // namespace sluice::cuda
