#pragma once

#include <array>
#include <atomic>
#include <span>
#include <vector>

#include "backends/cpu/weights.h"

namespace sluice::cpu {

// Keeps memory busy between parallel regions. A thread that waits fetches the weights with which it will begin the next
// products, as Gemm shares them out for a few rows.
class Lookahead {
 public:
  using Products = std::span<const PackedMatrix* const>;  // an `up` comes with its gate

  explicit Lookahead(int threads) : cursors_(threads) {}

  // These two are for the thread that starts regions.
  void expect(Products products);
  Products expected() const { return std::span(expected_).first(count_); }

  // Fetches a few lines, or returns false if none are left.
  bool fetch(int thread);

 private:
  // A region of more products than this is long enough to do without.
  static constexpr int kMostProducts = 32;

  struct alignas(kCacheLineBytes) Cursor {
    uint32_t version = 0;
    const PackedMatrix* matrix = nullptr;
    const std::byte* first = nullptr;  // panel
    int64_t length = 0;                // along the streams
    int64_t offset = 0;
    int pass = 0;
    int64_t fetched = 0;  // bytes
  };

  Cursor start(uint32_t version, int thread) const;

  std::vector<Cursor> cursors_;
  std::array<const PackedMatrix*, kMostProducts> expected_{};
  // The other threads' copy. One that reads it while it changes only fetches in vain.
  alignas(kCacheLineBytes) std::atomic<uint32_t> version_ = 0;
  std::atomic<int> count_ = 0;
  std::array<std::atomic<const PackedMatrix*>, kMostProducts> published_{};
};

}  // namespace sluice::cpu
