#include "backends/cuda/plan/key_ranges.h"

#include <algorithm>

namespace sluice::cuda {
namespace {

// Costs are counted in slices.
constexpr int kSwitchCost = 8;  // of going on to another range

}  // namespace

int share_keys(std::span<const Decode> decodes, int parallel, const StepView& view, int window) {
  KeyRange* key_ranges = window > 0 ? view.window_key_ranges : view.key_ranges;
  RangeList* range_lists = window > 0 ? view.window_range_lists : view.range_lists;
  const auto hidden = [&](const Decode& decode) {
    return window > 0 ? std::max(decode.keys - kMaxDrafts + 1 - window, 0) / kSliceKeys : 0;
  };
  // The step's own keys make one more slice.
  const auto slices_of = [&](const Decode& decode) { return ceil_div(decode.keys, kSliceKeys) - hidden(decode) + 1; };
  int64_t cost = -kSwitchCost;
  int least = kRangeRows;  // a slice for each warp; with several rows, warps take slices one after the other
  for (const Decode& decode : decodes) {
    cost += int64_t{ceil_div(decode.span.rows, kRangeRows)} * (slices_of(decode) + kSwitchCost);
    if (decode.span.rows > 1) least = kRangeRows / 2;
  }
  const int share = std::max(static_cast<int>(ceil_div(cost, parallel)), least);

  std::fill_n(key_ranges, parallel, KeyRange{});
  int ranges = parallel, shares = 0, left = 0, latest = 0, partials = 0;
  const auto next_range = [&]() -> KeyRange& {
    left -= kSwitchCost;
    if (left > 0) {
      latest = key_ranges[latest].next = ranges++;
    } else {
      latest = shares++, left = share;
    }
    return key_ranges[latest];
  };
  for (const Decode& decode : decodes) {
    const DecodeSpan& span = decode.span;
    for (int first_row = 0; first_row < span.rows; first_row += kRangeRows) {
      const int rows = std::min(span.rows - first_row, kRangeRows), slices = slices_of(decode), first = partials;
      KeyRange* leader = nullptr;
      for (int done = 0; done < slices; partials += rows) {
        KeyRange& range = next_range();
        const int begin = done;
        done = std::min(done + left, slices);
        left -= done - begin;
        range = {.sequence = span,
                 .offset = decode.offset,
                 .first_row = first_row,
                 .rows = rows,
                 .begin = (hidden(decode) + begin) * kSliceKeys,
                 .end = done == slices ? KeyRange::kAll : (hidden(decode) + done) * kSliceKeys,
                 .first_partial = partials,
                 .leader = leader != nullptr ? shares - 1 - ++leader->followers : KeyRange::kLeads};
        if (leader == nullptr) leader = &range;
      }
      for (int row = 0; row < rows; ++row)
        range_lists[span.first_row + first_row + row] = {first + row, (partials - first) / rows, rows};
    }
  }
  return ranges;
}

}  // namespace sluice::cuda
