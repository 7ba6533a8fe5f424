#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

namespace sluice::image {

// Keeps the values that were used last, within a number of bytes.
template <typename Value>
class Recent {
 public:
  using Shared = std::shared_ptr<const Value>;

  explicit Recent(int64_t most_bytes) : room_(most_bytes) {}

  // Null if it is not kept.
  Shared find(const std::string& key) {
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return found->second->value;
  }

  void keep(const std::string& key, Shared value, int64_t bytes) {
    if (by_key_.contains(key)) return;
    by_key_[key] = entries_.insert(entries_.end(), {key, std::move(value), bytes});
    for (room_ -= bytes; room_ < 0; entries_.pop_front()) {
      room_ += entries_.front().bytes;
      by_key_.erase(entries_.front().key);
    }
  }

 private:
  struct Entry {
    std::string key;
    Shared value;
    int64_t bytes;
  };

  int64_t room_;
  std::list<Entry> entries_;  // the latest last
  std::unordered_map<std::string, typename std::list<Entry>::iterator> by_key_;
};

}  // namespace sluice::image
