#pragma once

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/kernels/step_view.h"

// For experts in host memory. Either rows go to the host, within a graph, or the experts come to the device.
namespace sluice::cuda {

struct Queue;

// In pinned memory. The side that a signal is for sets it back to zero.
struct HostSignals {
  struct alignas(8) Request {
    int rows;  // above zero
    int mixture;
  };

  alignas(128) Request request;
  alignas(128) int answered;
};

// The host's end, with a row of each array for each of the step's.
struct HostDesk {
  HostSignals* signals = nullptr;
  float *x = nullptr, *scores = nullptr, *y = nullptr;
};

struct HandOver {
  StepView step;
  int rows = 0;
  int mixture = 0;
  const Bf16* input = nullptr;
  int width = 0;
  const float* scores = nullptr;
  int experts = 0, scores_stride = 0;
  HostDesk desk;
  unsigned* arrivals = nullptr;  // zero between launches
};

// Waits for the host. output = residual + its result.
struct TakeBack {
  StepView step;
  int rows = 0;
  int width = 0;
  HostDesk desk;
  const Bf16* residual = nullptr;
  Bf16* output = nullptr;
  Staging norm;
};

struct FetchExperts {
  const std::byte* source = nullptr;
  std::byte* target = nullptr;
  int64_t bytes = 0;
};

void launch(const HandOver& arguments, const Queue& queue);
void launch(const TakeBack& arguments, const Queue& queue);
void launch(const FetchExperts& arguments, const Queue& queue);

}  // namespace sluice::cuda
