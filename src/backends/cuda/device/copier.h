#pragma once

#include <array>

#include "backends/cuda/device/handles.h"
#include "backends/cuda/device/host_slabs.h"
#include "backends/cuda/plan/memory.h"

namespace sluice::cuda {

// Carries out a step's copies of states and pages, and owns the host memory that they spill to.
class Copier {
 public:
  Copier(const DeviceMemory& memory, const Capacity& capacity);

  // In one launch, unless there are very many.
  void copy(const Step& step, cudaStream_t stream);

 private:
  // Slots, or the pages of a pool.
  struct Kind {
    int on_device;
    HostSlabs on_host;

    CacheCopy resolve(const Step::Copy& copy);
  };

  int array_count_;
  DeviceArray<CacheArray> arrays_;
  std::array<Kind, kCacheKinds> kinds_;
};

}  // namespace sluice::cuda
