#pragma once

#include "backends/cpu/planner.h"

namespace sluice::cpu {

// Reads the rows of a packed embedding table.
class Lookup {
 public:
  Lookup(Planner& planner, const Matrix& table)
      : table_(planner.pack(table)), panel_(planner.local<float>(int64_t{table.cols} * kPanelRows)) {}

  void operator()(const Kernels& kernels, Token token, std::byte* scratch, float* y) const {
    float* weights = panel_.in(scratch);
    kernels.expand(table_->group_of(token, 1), table_->cols, reinterpret_cast<std::byte*>(weights));
    const float scale = table_->row_scales[token];
    for (int64_t col = 0; col < table_->cols; ++col) y[col] = weights[col * kPanelRows + token % kPanelRows] * scale;
  }

 private:
  const PackedMatrix* table_;
  Local<float> panel_;
};

}  // namespace sluice::cpu
