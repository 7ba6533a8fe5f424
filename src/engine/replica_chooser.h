#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/step.h"

namespace sluice {

// Sends a prompt to the replica where it should cost the least: the tokens of it that have not gone there before, and
// some more for each request that is there. So a conversation stays with its cache unless that replica is far busier.
class ReplicaChooser {
 public:
  explicit ReplicaChooser(int replicas);

  // `loads` has each replica's unfinished requests. Any thread may call.
  int choose(std::string_view salt, std::span<const Token> prompt, std::span<const int> loads);

 private:
  std::mutex mutex_;
  std::vector<std::vector<uint64_t>>
      seen_;       // for each replica, hashes of blocks, of which a later one replaces another
  int last_ = -1;  // equals take turns
};

}  // namespace sluice
