#pragma once

#include <deque>
#include <optional>

#include "backends/cpu/panels.h"
#include "backends/cpu/thread_pool.h"

namespace sluice::cpu {

// A matrix in panels, padded with zero rows to whole groups and followed by its row scales.
struct PackedMatrix {
  const Matrix* source = nullptr;
  std::byte* data = nullptr;  // set by Weights::load

  int rows() const { return source->rows; }
  int cols() const { return source->cols; }
  int groups() const { return ceil_div(rows(), kGroupRows); }
  int64_t group_bytes() const { return kGroupPanels * panel_bytes(source->format, cols()); }
  int64_t bytes() const { return round_up(groups() * (group_bytes() + kGroupRows * 4), kCacheLineBytes); }
  float* row_scales() const { return reinterpret_cast<float*>(data + groups() * group_bytes()); }

  Group group(int64_t index) const {
    return {source->format, data + index * group_bytes(), group_bytes() / kGroupPanels,
            row_scales() + index * kGroupRows};
  }
};

// Every matrix of a program.
class Weights {
 public:
  // Only makes room, so that planning reads no weights.
  const PackedMatrix* add(const Matrix& matrix);

  const PackedMatrix& first() const { return matrices_.front(); }
  int64_t bytes() const { return bytes_; }

  // Packs them all, and drops each page of a mapped checkpoint once it is read.
  void load(ThreadPool& pool);

 private:
  std::deque<PackedMatrix> matrices_;
  int64_t bytes_ = 0;
  std::optional<Reservation> memory_;
};

}  // namespace sluice::cpu
