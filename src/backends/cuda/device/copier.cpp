#include "backends/cuda/device/copier.h"

#include <algorithm>

namespace sluice::cuda {

Copier::Copier(const DeviceMemory& memory, const Capacity& capacity)
    : array_count_(static_cast<int>(memory.cache_arrays().size())),
      arrays_(allocate_device<CacheArray>(array_count_)),
      kinds_{{{capacity.slots, {capacity.host_slots, memory.copied_bytes(kSlots)}},
              {capacity.pages, {capacity.host_pages, memory.copied_bytes(kPages)}},
              {capacity.window_pages, {0, 0}}}} {
  const std::span arrays(memory.cache_arrays());
  check(cudaMemcpy(arrays_.get(), arrays.data(), arrays.size_bytes(), cudaMemcpyHostToDevice), "listing the caches");
}

CacheCopy Copier::Kind::resolve(const Step::Copy& copy) {
  const auto end = [&](int index) { return index < on_device ? index : CacheCopy::kHost; };
  const int last = std::max(copy.from, copy.to);
  return {end(copy.from), end(copy.to), last < on_device ? nullptr : on_host.entry(last - on_device)};
}

void Copier::copy(const Step& step, cudaStream_t stream) {
  std::array<std::span<const Step::Copy>, kCacheKinds> left{step.state_copies, step.page_copies,
                                                            step.window_page_copies};
  while (!std::ranges::all_of(left, std::ranges::empty)) {
    CopyBatch batch;
    for (int kind = 0; kind < kCacheKinds; ++kind) {
      CopyList& list = batch.lists[kind];
      for (; !left[kind].empty() && list.count < CopyList::kMost; left[kind] = left[kind].subspan(1))
        list.copies[list.count++] = kinds_[kind].resolve(left[kind].front());
    }
    apply_copies(batch, arrays_.get(), array_count_, stream);
  }
}

}  // namespace sluice::cuda
