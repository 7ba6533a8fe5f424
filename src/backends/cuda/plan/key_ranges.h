#pragma once

#include <span>

#include "backends/cuda/kernels/step_view.h"

namespace sluice::cuda {

struct Decode {
  DecodeSpan span;
  int offset = 0;  // of its first row
  int keys = 0;    // before that row; a wrong figure only makes the shares uneven
};

// Cuts the sequences' keys into `parallel` equal shares for decode attention. Share i starts with key range i. Fills in
// the view's key_ranges and range_lists, and returns the number of ranges.
//
// With a `window` it fills in the view's other pair, and leaves out the keys that no row can see. Decode::keys must
// then be at most kMaxDrafts too high.
int share_keys(std::span<const Decode> decodes, int parallel, const StepView& view, int window = 0);

}  // namespace sluice::cuda
