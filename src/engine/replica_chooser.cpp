#include "engine/replica_chooser.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "engine/block_hashes.h"

namespace sluice {
namespace {

constexpr size_t kRememberedBlocks = size_t{1} << 17;
constexpr int64_t kTokensPerRequest = 256;

}  // namespace

ReplicaChooser::ReplicaChooser(int replicas) : seen_(replicas, std::vector<uint64_t>(kRememberedBlocks)) {}

int ReplicaChooser::choose(std::string_view salt, std::span<const Token> prompt, std::span<const int> loads) {
  std::vector<uint64_t> blocks;
  extend_block_hashes(blocks, prompt, std::hash<std::string_view>{}(salt));
  const std::lock_guard lock(mutex_);
  const int count = static_cast<int>(seen_.size()), first = last_ + 1;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int i = 0; i < count; ++i) {
    const int replica = (first + i) % count;
    const auto seen = [&](uint64_t block) { return seen_[replica][block % kRememberedBlocks] == block; };
    const int64_t unseen = std::find_if(blocks.rbegin(), blocks.rend(), seen) - blocks.rbegin();
    const int64_t cost = unseen * kPageTokens + loads[replica] * kTokensPerRequest;
    if (cost >= least) continue;
    least = cost;
    last_ = replica;
  }
  for (const uint64_t block : blocks) seen_[last_][block % kRememberedBlocks] = block;
  return last_;
}

}  // namespace sluice
