#pragma once

#include <deque>
#include <optional>

#include "backends/cpu/coded_panels.h"
#include "backends/cpu/thread_pool.h"

namespace sluice::cpu {

// A matrix in panels, padded with zero rows to whole groups. The first panels of all groups lie together, then the
// second ones, so that walking the groups reads a few long streams. The row scales come last.
struct PackedMatrix {
  explicit PackedMatrix(const Matrix& matrix);

  // An expert's description is never in the cache, so all that a product needs of `source` is repeated here.
  const Matrix* source;
  const std::vector<int32_t>* input_order;
  WeightFormat format;
  int rows, cols;
  int64_t panel_bytes = 0, stream_bytes = 0;
  std::byte* data = nullptr;  // set by Weights::load
  std::optional<CodedLayout> coded;

  int groups() const { return ceil_div(rows, kGroupRows); }
  int64_t bytes() const { return kGroupPanels * stream_bytes + int64_t{4} * kGroupRows * groups(); }
  float* row_scales() const { return reinterpret_cast<float*>(data + kGroupPanels * stream_bytes); }

  std::byte* panel_of(int row) const {
    return data + row % kGroupRows / kPanelRows * stream_bytes + row / kGroupRows * panel_bytes;
  }

  Group group_of(int first_row, int panels) const {
    return {format, panel_of(first_row), stream_bytes, panels, row_scales() + first_row, coded ? &*coded : nullptr};
  }
};

// Every matrix of a program.
class Weights {
 public:
  // Only makes room, so that planning reads no weights.
  const PackedMatrix* add(const Matrix& matrix);

  int64_t bytes() const { return bytes_; }

  // Packs them all, and drops each page of a mapped checkpoint once it is read.
  void load(ThreadPool& pool);

 private:
  std::deque<PackedMatrix> matrices_;
  int64_t bytes_ = 0;
  std::optional<Reservation> memory_;
};

}  // namespace sluice::cpu
