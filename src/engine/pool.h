#pragma once

#include <functional>
#include <queue>
#include <vector>

namespace sluice {

constexpr int kNoSlot = -1;

// Hands out the numbers below `size`, lowest first: a CPU's caches take memory only where they have been touched.
class Pool {
 public:
  explicit Pool(int size) : size_(size) {}

  int used() const { return untouched_ - static_cast<int>(returned_.size()); }
  int free() const { return size_ - used(); }

  // Needs free() > 0.
  int take() {
    if (returned_.empty()) return untouched_++;
    const int number = returned_.top();
    returned_.pop();
    return number;
  }

  void give_back(int number) { returned_.push(number); }

 private:
  int size_;
  int untouched_ = 0;  // the lowest number never handed out
  std::priority_queue<int, std::vector<int>, std::greater<>> returned_;
};

}  // namespace sluice
