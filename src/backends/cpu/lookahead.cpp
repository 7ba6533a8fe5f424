#include "backends/cpu/lookahead.h"

#include <algorithm>

namespace sluice::cpu {
namespace {

// The most that a thread fetches, which should stay in its second-level cache.
constexpr int64_t kBudgetBytes = 768 << 10;

// A pass fetches every other panel. A product that begins early thus finds some streams in the cache, and keeps memory
// busy with the rest.
constexpr int kPasses = 2;

constexpr int64_t kStepBytes = 8 * kCacheLineBytes;  // of each panel

}  // namespace

void Lookahead::expect(Products products) {
  if (products.size() > kMostProducts || std::ranges::equal(products, expected())) return;
  std::ranges::copy(products, expected_.begin());
  for (size_t i = 0; i < products.size(); ++i) published_[i].store(products[i], std::memory_order_relaxed);
  count_.store(static_cast<int>(products.size()), std::memory_order_release);
  version_.store(version_.load() + 1, std::memory_order_release);
}

Lookahead::Cursor Lookahead::start(uint32_t version, int thread) const {
  const std::span products = std::span(published_).first(count_);
  int groups = 0;
  for (const PackedMatrix* matrix : products) groups += matrix->groups();
  const int threads = static_cast<int>(cursors_.size());
  int first = share_start(groups, thread, threads);
  const int count = share_start(groups, thread + 1, threads) - first;
  for (const PackedMatrix* matrix : products) {
    if (first < matrix->groups()) {
      return {.version = version,
              .matrix = matrix,
              .first = matrix->panel_of(first * kGroupRows),
              .length = std::min(count, matrix->groups() - first) * matrix->group_stride};
    }
    first -= matrix->groups();
  }
  return {version};
}

bool Lookahead::fetch(int thread) {
  Cursor& cursor = cursors_[thread];
  if (const uint32_t version = version_; version != cursor.version) cursor = start(version, thread);
  if (cursor.fetched >= kBudgetBytes || cursor.offset >= cursor.length) return false;

  const PackedMatrix& matrix = *cursor.matrix;
  for (int64_t line = 0; line < kStepBytes; line += kCacheLineBytes) {
    for (int panel = cursor.pass; panel < matrix.streams; panel += kPasses) {
      __builtin_prefetch(cursor.first + panel * matrix.stream_bytes + cursor.offset + line, 0, 2);
    }
  }
  cursor.fetched += matrix.streams / kPasses * kStepBytes;
  cursor.offset += kStepBytes;
  if (cursor.offset >= cursor.length && ++cursor.pass < kPasses) cursor.offset = 0;
  return true;
}

}  // namespace sluice::cpu
