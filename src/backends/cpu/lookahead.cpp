#include "backends/cpu/lookahead.h"

#include <algorithm>

namespace sluice::cpu {
namespace {

// A few threads hardly wait, and only lose by fetching much. No thread fetches more than its second-level cache holds.
int64_t budget_for(int threads) { return int64_t{std::min(threads, 16)} * (16 << 10); }

constexpr int64_t kStepBytes = 4 * kCacheLineBytes;  // of each panel

}  // namespace

Lookahead::Cursor Lookahead::start(const std::vector<Operands>& products, int thread) const {
  int groups = 0;
  for (const Operands& operands : products) groups += operands.weight->groups();
  const int threads = static_cast<int>(cursors_.size());
  int first = share_start(groups, thread, threads);
  const int count = share_start(groups, thread + 1, threads) - first;
  for (const Operands& operands : products) {
    const int own = operands.weight->groups();
    if (first < own) return {&products, operands, first, std::min(own, first + count), 0, false, budget_for(threads)};
    first -= own;
  }
  return {&products};
}

bool Lookahead::fetch(int thread) {
  Cursor& cursor = cursors_[thread];
  const std::vector<Operands>* expected = expected_.load(std::memory_order_relaxed);
  if (expected != cursor.products) cursor = start(*expected, thread);
  if (cursor.budget <= 0 || cursor.group == cursor.end_group) return false;

  const PackedMatrix& matrix = cursor.in_up ? *cursor.operands.up : *cursor.operands.weight;
  const int64_t panel_bytes = matrix.panel_bytes();
  const int64_t stream_bytes = matrix.stream_bytes();
  const std::byte* from = matrix.data + cursor.group * panel_bytes + cursor.offset;
  for (int64_t line = 0; line < kStepBytes; line += kCacheLineBytes) {
    for (int panel = 0; panel < kGroupPanels; ++panel) __builtin_prefetch(from + panel * stream_bytes + line, 0, 2);
  }
  cursor.budget -= kGroupPanels * kStepBytes;
  cursor.offset += kStepBytes;
  if (cursor.offset >= panel_bytes) {
    cursor.offset = 0;
    cursor.in_up = !cursor.in_up && cursor.operands.up != nullptr;
    if (!cursor.in_up) ++cursor.group;
  }
  return true;
}

}  // namespace sluice::cpu
