#include "backends/cuda/plan/copies.h"

namespace sluice::cuda {

std::vector<CopyBatch> plan_copies(const Step& step, std::span<int> folded) {
  std::vector<CopyBatch> batches;
  const auto add = [&](const std::vector<Step::Copy>& copies, CopyList CopyBatch::*kind) {
    for (size_t i = 0; i < copies.size(); ++i) {
      if (i / CopyList::kMost == batches.size()) batches.emplace_back();
      CopyList& list = batches[i / CopyList::kMost].*kind;
      list.copies[list.count++] = copies[i];
    }
  };
  add(step.state_copies, &CopyBatch::states);
  add(step.page_copies, &CopyBatch::pages);
  for (const Step::Copy& copy : step.state_copies) folded[copy.to] = folded[copy.from];
  return batches;
}

}  // namespace sluice::cuda
