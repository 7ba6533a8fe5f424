#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <vector>

namespace sluice::cuda {

// Pinned host memory, by the address that kernels use.
std::shared_ptr<std::byte> pin_slab(int device, int64_t bytes);

// Entries of one size in pinned host memory, which is taken as they come into use, lowest first. Pinning takes longer
// than a step, so other threads pin slabs of entries ahead of their use.
class HostSlabs {
 public:
  HostSlabs(int entries, int64_t entry_bytes);

  // The address that kernels use. Waits only if spills have outrun the pinning.
  std::byte* entry(int index);

 private:
  void pin_up_to(int64_t slab);

  int entries_;
  int64_t entry_bytes_;
  int64_t slab_entries_;
  std::vector<std::shared_future<std::shared_ptr<std::byte>>> slabs_;
};

}  // namespace sluice::cuda
