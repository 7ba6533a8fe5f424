#pragma once

#include <map>

#include "backends/cuda/device/handles.h"
#include "backends/cuda/plan/memory.h"

namespace sluice::cuda {

// Carries out a step's copies of states and pages, and owns the host memory that they spill to.
class Copier {
 public:
  Copier(const DeviceMemory& memory, const Capacity& capacity);

  // In one launch, unless there are hundreds.
  void copy(const Step& step, cudaStream_t stream);

 private:
  // Slots or pages.
  struct Kind {
    int on_device = 0, on_host = 0;
    int64_t bytes = 0;
    std::map<int64_t, PinnedArray<std::byte>> slabs;  // by their first entry

    std::byte* host_entry(int index);
    CacheCopy resolve(const Step::Copy& copy);
  };

  int array_count_;
  DeviceArray<CacheArray> arrays_;
  Kind states_, pages_;
};

}  // namespace sluice::cuda
