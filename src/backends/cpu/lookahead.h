#pragma once

#include <atomic>
#include <vector>

#include "backends/cpu/weights.h"

namespace sluice::cpu {

// Keeps memory busy between parallel regions. A thread that waits fetches the weights with which it will begin the next
// products, as Gemm shares them out for a few rows.
class Lookahead {
 public:
  struct Operands {
    const PackedMatrix* weight = nullptr;
    const PackedMatrix* up = nullptr;
  };

  explicit Lookahead(int threads) : cursors_(threads) {}

  // `products` must outlive the threads' waits.
  void expect(const std::vector<Operands>* products) { expected_.store(products, std::memory_order_relaxed); }

  // Fetches a few lines, or returns false if none are left.
  bool fetch(int thread);

 private:
  struct alignas(kCacheLineBytes) Cursor {
    const std::vector<Operands>* products = nullptr;
    Operands operands;
    int64_t group = 0;
    int64_t end_group = 0;
    int64_t offset = 0;  // within the group's panels
    bool in_up = false;
    int64_t budget = 0;
  };

  Cursor start(const std::vector<Operands>& products, int thread) const;

  std::vector<Cursor> cursors_;
  alignas(kCacheLineBytes) std::atomic<const std::vector<Operands>*> expected_ = nullptr;
};

}  // namespace sluice::cpu
