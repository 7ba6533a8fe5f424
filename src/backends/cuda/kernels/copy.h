#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/step.h"

namespace sluice::cuda {

// One array of a layer, with an entry for each slot or for each page.
struct CacheArray {
  std::byte* base = nullptr;
  int entry_bytes = 0;  // a multiple of 16
  bool paged = false;
};

// Copies that travel as a kernel's arguments, of which there may be 4 KiB.
struct CopyList {
  static constexpr int kMost = 192;

  int count = 0;
  Step::Copy copies[kMost];
};

struct CopyBatch {
  CopyList states, pages;
};

}  // namespace sluice::cuda
