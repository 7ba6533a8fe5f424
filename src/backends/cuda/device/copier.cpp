#include "backends/cuda/device/copier.h"

#include <algorithm>

namespace sluice::cuda {

Copier::Copier(const DeviceMemory& memory, const Capacity& capacity)
    : array_count_(static_cast<int>(memory.cache_arrays().size())),
      arrays_(allocate_device<CacheArray>(array_count_)),
      states_{capacity.slots, capacity.host_slots, memory.copied_bytes(false)},
      pages_{capacity.pages, capacity.host_pages, memory.copied_bytes(true)} {
  const std::span arrays(memory.cache_arrays());
  check(cudaMemcpy(arrays_.get(), arrays.data(), arrays.size_bytes(), cudaMemcpyHostToDevice), "listing the caches");
}

// Pinning is a slow call, so entries come in slabs.
std::byte* Copier::Kind::host_entry(int index) {
  constexpr int64_t kSlabBytes = 64 << 20;
  const int64_t entries = std::max<int64_t>(kSlabBytes / bytes, 1), first = index - index % entries;
  PinnedArray<std::byte>& slab = slabs[first];
  if (!slab) slab = allocate_pinned<std::byte>(std::min(entries, on_host - first) * bytes);
  return slab.get() + (index - first) * bytes;
}

CacheCopy Copier::Kind::resolve(const Step::Copy& copy) {
  const auto end = [&](int index) { return index < on_device ? index : CacheCopy::kHost; };
  const int last = std::max(copy.from, copy.to);
  return {end(copy.from), end(copy.to), last < on_device || bytes == 0 ? nullptr : host_entry(last - on_device)};
}

void Copier::copy(const Step& step, cudaStream_t stream) {
  for (size_t first = 0; first < std::max(step.state_copies.size(), step.page_copies.size());
       first += CopyList::kMost) {
    CopyBatch batch;
    const auto fill = [&](CopyList& list, Kind& kind, const std::vector<Step::Copy>& copies) {
      for (size_t i = first; i < copies.size() && list.count < CopyList::kMost; ++i)
        list.copies[list.count++] = kind.resolve(copies[i]);
    };
    fill(batch.states, states_, step.state_copies);
    fill(batch.pages, pages_, step.page_copies);
    apply_copies(batch, arrays_.get(), array_count_, stream);
  }
}

}  // namespace sluice::cuda
