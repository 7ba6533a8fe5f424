#pragma once

#include <memory>

#include "backends/cuda/backend.h"
#include "backends/cuda/gpu.h"
#include "runtime/backend.h"

// The part of the back end that needs CUDA. A build without it has absent.cpp instead.
namespace sluice::cuda {

// Whether the driver's device file exists, which takes no time to find out.
bool driver_loaded();

struct Card {
  Gpu gpu;
  Hardware hardware;
};

Card open_card();
int64_t free_device_bytes();

std::unique_ptr<Executor> make_executor(const Gpu& gpu, const Program& program, const Precision& precision,
                                        const Capacity& capacity, const Options& options);

}  // namespace sluice::cuda
