#pragma once

#include <memory>

#include "runtime/backend.h"

namespace sluice::cuda {

struct Options {
  // Plans only the `mma` kernels, as on Ampere, Ada and Blackwell, so that a Hopper card can test them.
  bool portable_kernels = false;
};

// Whether this machine shows an NVIDIA GPU, usable or not.
bool gpu_present();

// Fails, naming the remedy, if there is no GPU that this build can use.
std::unique_ptr<Backend> make_backend(const Options& options = {});

// Plans and sizes memory for an H100 on any machine, with or without CUDA. It cannot load.
std::unique_ptr<Backend> make_planning_backend(const Options& options = {});

}  // namespace sluice::cuda
