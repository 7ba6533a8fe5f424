#pragma once

#include <algorithm>
#include <deque>
#include <optional>

#include "backends/cpu/coded_panels.h"
#include "backends/cpu/thread_pool.h"

namespace sluice::cpu {

// A matrix in panels, padded with zero rows to whole groups. The panels are dealt out to a few long streams, which a
// walk over the groups reads side by side. The row scales come last.
//
// A gate and its `up` are read in turns of a group. They share their streams, which thus stay unbroken.
struct PackedMatrix {
  explicit PackedMatrix(const Matrix& matrix);

  // An expert's description is never in the cache, so all that a product needs of `source` is repeated here.
  const Matrix* source;
  const std::vector<int32_t>* input_order;
  WeightFormat format;
  int rows, cols;
  int streams;                  // kGroupPanels, or half as many
  bool shares_streams = false;  // those of the matrix that was added before it
  int64_t panel_bytes = 0;
  std::optional<CodedLayout> coded;
  // Set by Weights::load.
  std::byte* data = nullptr;
  float* row_scales = nullptr;
  int64_t group_stride = 0, stream_bytes = 0;

  int groups() const { return ceil_div(rows, kGroupRows); }
  int64_t group_bytes() const { return kGroupPanels / streams * panel_bytes; }  // in each stream
  int64_t bytes() const {
    return streams * round_up(groups() * group_bytes(), kCacheLineBytes) + int64_t{4} * kGroupRows * groups();
  }

  // Neighbouring tasks, each of `panels`, continue the same streams.
  int first_row_of(int task, int panels) const {
    const int step = std::max(panels, streams), steps = groups() * kGroupPanels / step;
    return (task % steps * step + task / steps * panels) * kPanelRows;
  }

  std::byte* panel_of(int row) const {
    const int panel = row % kGroupRows / kPanelRows;
    return data + panel % streams * stream_bytes + panel / streams * panel_bytes + row / kGroupRows * group_stride;
  }

  Group group_of(int first_row, int panels) const {
    return {format,  panel_of(first_row), stream_bytes, panels, row_scales + first_row, coded ? &*coded : nullptr,
            streams, panel_bytes};
  }
};

// Every matrix of a program.
class Weights {
 public:
  // Only makes room, so that planning reads no weights. An `up` names its `gate`.
  const PackedMatrix* add(const Matrix& matrix, const PackedMatrix* gate = nullptr);

  int64_t bytes() const { return bytes_; }

  // Packs them all, and drops each page of a mapped checkpoint once it is read.
  void load(ThreadPool& pool);

 private:
  std::deque<PackedMatrix> matrices_;
  int64_t bytes_ = 0;
  std::optional<Reservation> memory_;
};

}  // namespace sluice::cpu
