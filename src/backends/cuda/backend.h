#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/backend.h"

namespace sluice::cuda {

// A step of more rows copies experts from host memory to the GPU, which needs a second copy of them there.
constexpr int kMostHostRows = 512;

// Runs some ops on the host.
struct MixOnHost {
  // The arrays have the rows of an op's input, its scores, and its output less the residual. For one row there may be a
  // forecast of the next op's scores.
  std::function<void(int index, int rows, const float* x, const float* scores, const float* forecast, float* y)> mix;
  std::function<void()> idle;  // is called again and again between those, and must be brief
};

// Packs the weights of ops that have `scores` and no shared expert.
using LoadOnHost = std::function<MixOnHost(const std::vector<const op::Moe*>& mixtures, int most_rows)>;

struct Options {
  // Plans only the `mma` kernels, as on Ampere, Ada and Blackwell, so that a Hopper card can test them.
  bool portable_kernels = false;
  // Tiles each GEMM by lot and not for speed, so that tests reach every kernel. Successive seeds take them in turn.
  std::optional<int> tiling_seed;

  int host_mixtures = 0;  // the first so many of a program's keep their routed experts in host memory
  LoadOnHost load_on_host;
};

// Whether this machine shows an NVIDIA GPU, usable or not.
bool gpu_present();

// Fails, naming the remedy, if there is no GPU that this build can use.
std::unique_ptr<Backend> make_backend(const Options& options = {});

// Plans and sizes memory for an H100 on any machine, with or without CUDA. It cannot load.
std::unique_ptr<Backend> make_planning_backend(const Options& options = {});

}  // namespace sluice::cuda
