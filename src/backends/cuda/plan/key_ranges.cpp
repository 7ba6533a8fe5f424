#include "backends/cuda/plan/key_ranges.h"

#include <algorithm>

namespace sluice::cuda {
namespace {

// Costs are counted in slices.
constexpr int kSwitchCost = 8;  // of going on to another range

int slices_of(const Decode& decode) { return ceil_div(decode.keys, kSliceKeys) + 1; }  // the step's own keys make one

}  // namespace

int share_keys(std::span<const Decode> decodes, int parallel, const StepView& view) {
  int64_t cost = -kSwitchCost;
  int least = kRangeRows;  // a slice for each warp; with several rows, warps take slices one after the other
  for (const Decode& decode : decodes) {
    cost += int64_t{ceil_div(decode.span.rows, kRangeRows)} * (slices_of(decode) + kSwitchCost);
    if (decode.span.rows > 1) least = kRangeRows / 2;
  }
  const int share = std::max(static_cast<int>(ceil_div(cost, parallel)), least);

  std::fill_n(view.key_ranges, parallel, KeyRange{});
  int ranges = parallel, shares = 0, left = 0, latest = 0, partials = 0;
  const auto next_range = [&]() -> KeyRange& {
    left -= kSwitchCost;
    if (left > 0) {
      latest = view.key_ranges[latest].next = ranges++;
    } else {
      latest = shares++, left = share;
    }
    return view.key_ranges[latest];
  };
  for (const Decode& decode : decodes) {
    const DecodeSpan& span = decode.span;
    for (int first_row = 0; first_row < span.rows; first_row += kRangeRows) {
      const int rows = std::min(span.rows - first_row, kRangeRows), slices = slices_of(decode), first = partials;
      for (int done = 0; done < slices; partials += rows) {
        KeyRange& range = next_range();
        const int begin = done;
        done = std::min(done + left, slices);
        left -= done - begin;
        range = {.sequence = span,
                 .offset = decode.offset,
                 .first_row = first_row,
                 .rows = rows,
                 .begin = begin * kSliceKeys,
                 .end = done == slices ? KeyRange::kAll : done * kSliceKeys,
                 .first_partial = partials};
      }
      for (int row = 0; row < rows; ++row)
        view.range_lists[span.first_row + first_row + row] = {first + row, (partials - first) / rows, rows};
    }
  }
  return ranges;
}

}  // namespace sluice::cuda
