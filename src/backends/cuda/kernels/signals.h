#pragma once

#include "backends/cuda/kernels/step_view.h"
#include "runtime/taps.h"

// The ops of convolutional networks, all in f32.
namespace sluice::cuda {

struct Queue;

struct Signals {
  StepView step;
  int rows = 0;        // at most
  int row_points = 0;  // of the input
  int channels = 0;    // of the input
  const float* input = nullptr;
  float* output = nullptr;
};

// See op::Convolution.
struct Convolve {
  Signals signals;
  int columns = 0;
  Taps down, across;
  int outputs = 0;
  const float *weights = nullptr, *bias = nullptr, *residual = nullptr;
};

// See op::GroupNorm.
struct GroupNorm {
  Signals signals;
  int groups = 0;
  float eps = 0;
  const float *scale = nullptr, *bias = nullptr;
};

// See op::Snake.
struct Snake {
  static constexpr int kTaps = 12;

  Signals signals;
  std::array<float, kTaps> up{}, down{};
  const float *frequency = nullptr, *gain = nullptr;
};

void launch(const Convolve& arguments, const Queue& queue);
void launch(const GroupNorm& arguments, const Queue& queue);
void launch(const Snake& arguments, const Queue& queue);

}  // namespace sluice::cuda
