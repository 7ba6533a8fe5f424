#pragma once

#include <cstddef>
#include <cstdint>

namespace sluice::cuda {

enum CacheKind : uint8_t { kSlots, kPages, kWindowPages, kCacheKinds };

// One array of a layer, with an entry for each slot or for each page of a pool.
struct CacheArray {
  std::byte* base = nullptr;
  int entry_bytes = 0;  // a multiple of 16
  CacheKind kind = kSlots;
  int64_t host_offset = 0;  // of its entry, among those of a slot or a page that lies in host memory
};

struct CacheCopy {
  static constexpr int kHost = -1;

  int from = 0, to = 0;
  std::byte* host = nullptr;  // pinned, for the end that is kHost
};

// Copies that travel as a kernel's arguments, of which there may be 4 KiB.
struct CopyList {
  static constexpr int kMost = 80;

  int count = 0;
  CacheCopy copies[kMost];
};

struct CopyBatch {
  CopyList lists[kCacheKinds];
};

}  // namespace sluice::cuda
