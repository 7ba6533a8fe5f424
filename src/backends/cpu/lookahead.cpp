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

void Lookahead::expect(std::span<const Operands> products) {
  if (products.size() > kMostProducts || std::ranges::equal(products, expected())) return;
  std::ranges::copy(products, expected_.begin());
  for (size_t i = 0; i < products.size(); ++i) {
    published_[i][0].store(products[i].weight, std::memory_order_relaxed);
    published_[i][1].store(products[i].up, std::memory_order_relaxed);
  }
  count_.store(static_cast<int>(products.size()), std::memory_order_release);
  version_.store(version_.load() + 1, std::memory_order_release);
}

Lookahead::Cursor Lookahead::start(uint32_t version, int thread) const {
  const std::span products = std::span(published_).first(count_);
  int groups = 0;
  for (const auto& [weight, up] : products) groups += weight.load()->groups();
  const int threads = static_cast<int>(cursors_.size());
  int first = share_start(groups, thread, threads);
  const int count = share_start(groups, thread + 1, threads) - first;
  for (const auto& [weight, up] : products) {
    const Operands operands{weight, up};
    const int own = operands.weight->groups();
    if (first < own) {
      return {.version = version,
              .operands = operands,
              .first_group = first,
              .end_group = std::min(own, first + count),
              .group = first};
    }
    first -= own;
  }
  return {version};
}

bool Lookahead::fetch(int thread) {
  Cursor& cursor = cursors_[thread];
  if (const uint32_t version = version_; version != cursor.version) cursor = start(version, thread);
  if (cursor.fetched >= kBudgetBytes || cursor.group == cursor.end_group) return false;

  const PackedMatrix& matrix = cursor.in_up ? *cursor.operands.up : *cursor.operands.weight;
  const std::byte* from = matrix.data + cursor.group * matrix.panel_bytes + cursor.offset;
  for (int64_t line = 0; line < kStepBytes; line += kCacheLineBytes) {
    for (int panel = cursor.pass; panel < kGroupPanels; panel += kPasses) {
      __builtin_prefetch(from + panel * matrix.stream_bytes + line, 0, 2);
    }
  }
  cursor.fetched += kGroupPanels / kPasses * kStepBytes;
  cursor.offset += kStepBytes;
  if (cursor.offset >= matrix.panel_bytes) {
    cursor.offset = 0;
    cursor.in_up = !cursor.in_up && cursor.operands.up != nullptr;
    if (!cursor.in_up) ++cursor.group;
    if (cursor.group == cursor.end_group && ++cursor.pass < kPasses) cursor.group = cursor.first_group;
  }
  return true;
}

}  // namespace sluice::cpu
