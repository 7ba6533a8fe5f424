#pragma once

#include <cstdint>
#include <optional>

namespace sluice::cuda {

// What planning needs to know of a card. The defaults describe an H100 SXM.
struct Gpu {
  int multiprocessors = 132;
  int shared_bytes = 228 * 1024;  // of one multiprocessor
  bool hopper = true;             // has wgmma
  double clock_hz = 1.755e9;
  double bytes_per_second = 3.04e12;
  std::optional<int> tiling_seed;  // see Options

  // The dynamic shared memory that each of `blocks` co-resident blocks can have. The system keeps 1 KiB of each.
  int shared_bytes_per_block(int blocks) const { return shared_bytes / blocks - 1024; }
};

}  // namespace sluice::cuda
