#include "backends/cuda/device/host_slabs.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "backends/cuda/kernels/queue.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

constexpr int64_t kSlabBytes = 64 << 20;
constexpr int kSlabsAhead = 3;

}  // namespace

// The driver holds up launches while it pins, so the slow part, faulting the pages in, comes before that.
std::shared_ptr<std::byte> pin_slab(int device, int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("there is no room in host memory for {} more bytes", bytes);
  const std::shared_ptr<void> mapping(start, [bytes](void* address) { munmap(address, bytes); });
  madvise(start, bytes, MADV_HUGEPAGE);
  std::memset(start, 0, bytes);
  check(cudaSetDevice(device), "pinning host memory");
  check(cudaHostRegister(start, bytes, cudaHostRegisterMapped), "pinning host memory");
  void* on_device = nullptr;
  check(cudaHostGetDevicePointer(&on_device, start, 0), "pinning host memory");
  return {static_cast<std::byte*>(on_device), [mapping](std::byte*) { cudaHostUnregister(mapping.get()); }};
}

HostSlabs::HostSlabs(int entries, int64_t entry_bytes)
    : entries_(entry_bytes > 0 ? entries : 0),
      entry_bytes_(entry_bytes),
      slab_entries_(std::max<int64_t>(kSlabBytes / std::max<int64_t>(entry_bytes, 1), 1)) {
  pin_up_to(0);
}

std::byte* HostSlabs::entry(int index) {
  if (entry_bytes_ == 0) return nullptr;
  pin_up_to(index / slab_entries_ + kSlabsAhead);
  return slabs_[index / slab_entries_].get().get() + index % slab_entries_ * entry_bytes_;
}

void HostSlabs::pin_up_to(int64_t slab) {
  while (std::ssize(slabs_) <= slab) {
    const int64_t entries = std::min(slab_entries_, entries_ - std::ssize(slabs_) * slab_entries_);
    if (entries <= 0) return;
    int device = 0;
    check(cudaGetDevice(&device), "pinning host memory");
    slabs_.emplace_back(std::async(std::launch::async, pin_slab, device, entries * entry_bytes_));
  }
}

}  // namespace sluice::cuda
