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
  struct Operands {
    const PackedMatrix* weight = nullptr;
    const PackedMatrix* up = nullptr;

    bool operator==(const Operands&) const = default;
  };

  explicit Lookahead(int threads) : cursors_(threads) {}

  // These two are for the thread that starts regions.
  void expect(std::span<const Operands> products);
  std::span<const Operands> expected() const { return std::span(expected_).first(count_); }

  // Fetches a few lines, or returns false if none are left.
  bool fetch(int thread);

 private:
  // A region of more products than this is long enough to do without.
  static constexpr int kMostProducts = 32;

  struct alignas(kCacheLineBytes) Cursor {
    uint32_t version = 0;
    Operands operands;
    int64_t first_group = 0;
    int64_t end_group = 0;
    int64_t group = 0;
    int64_t offset = 0;  // within the group's panels
    int pass = 0;
    bool in_up = false;
    int64_t fetched = 0;  // bytes
  };

  Cursor start(uint32_t version, int thread) const;

  std::vector<Cursor> cursors_;
  std::array<Operands, kMostProducts> expected_;
  // The other threads' copy. One that reads it while it changes only fetches in vain.
  alignas(kCacheLineBytes) std::atomic<uint32_t> version_ = 0;
  std::atomic<int> count_ = 0;
  std::array<std::array<std::atomic<const PackedMatrix*>, 2>, kMostProducts> published_{};
};

}  // namespace sluice::cpu
