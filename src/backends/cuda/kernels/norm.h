#pragma once

#include "backends/cuda/kernels/rows.h"
#include "runtime/activation.h"

namespace sluice::cuda {

constexpr int kMaxNormGroup = 16384;

// op::Norm, and whatever else works on a row by itself, such as a projection's bias. Each step is optional:
//
//   x = outer_gain * activation(inner_gain * source + source_bias) * factor
//   in each group, the norm
//   x = x * modulation.scale + modulation.shift
//   output = x + residual_gain * residual
struct Norm {
  const int* count = nullptr;  // of rows
  int rows = 0;                // at most
  int width = 0;
  int padding = 0;  // columns of zeros that follow in the output
  RowArray source, factor, residual;
  RowArray output;  // may be the source
  Staging staging;

  const float* source_bias = nullptr;
  Activation activation = Activation::none;
  float inner_gain = 1, outer_gain = 1, residual_gain = 1;

  int groups = 0;
  const int* edges = nullptr;  // [groups + 1], multiples of 4
  int grouped_width = 0, widest_group = 0;
  bool centred = false;
  float eps = 0;
  const float* scale = nullptr;
  const float* bias = nullptr;

  // Columns of Step::conditions, for rows of type 0.
  struct Modulation {
    const float* scale = nullptr;
    const float* shift = nullptr;
    int type_stride = 0;
    const RowExtras* extras = nullptr;
  } modulation;
};

void launch(const Norm& arguments, const Queue& queue);

}  // namespace sluice::cuda
