#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sluice {

// A buffer that is in use from launch `first` to launch `last`, both included.
struct Lifetime {
  int64_t bytes = 0;
  int first = 0;
  int last = 0;
};

struct ArenaLayout {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

constexpr int64_t kArenaAlignment = 256;

// Places buffers in one block of memory so that those in use together never overlap.
ArenaLayout lay_out(std::span<const Lifetime> buffers);

}  // namespace sluice
