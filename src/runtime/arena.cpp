#include "runtime/arena.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/portable.h"

namespace sluice {

// First fit, in order of birth.
ArenaLayout lay_out(std::span<const Lifetime> buffers) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return buffers[a].first < buffers[b].first; });

  ArenaLayout layout{.offsets = std::vector<int64_t>(buffers.size())};
  std::map<int64_t, Lifetime> live;  // by offset
  for (const size_t index : order) {
    Lifetime buffer = buffers[index];
    buffer.bytes = round_up(std::max<int64_t>(buffer.bytes, 1), kArenaAlignment);
    std::erase_if(live, [&](const auto& entry) { return entry.second.last < buffer.first; });
    int64_t offset = 0;
    for (const auto& [start, other] : live) {
      if (offset + buffer.bytes <= start) break;
      offset = start + other.bytes;
    }
    live.emplace(offset, buffer);
    layout.offsets[index] = offset;
    layout.bytes = std::max(layout.bytes, offset + buffer.bytes);
  }
  return layout;
}

}  // namespace sluice
