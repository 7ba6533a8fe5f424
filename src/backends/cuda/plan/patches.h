#pragma once

#include <vector>

#include "backends/cuda/plan/layout.h"

namespace sluice::cuda {

// Whether a sequence needs a row of TokenRecords, which the caller zeroes before the patches are applied.
bool adjusts_logits(const Step::Admission& admission);

// Appends the writes that give a step's new sequences their slots and its new pages their places.
void add_patches(const Layout& layout, const Step& step, std::vector<Patch>& patches);

}  // namespace sluice::cuda
