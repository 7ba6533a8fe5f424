#include "backends/cuda/kernels/packing.h"

#include <algorithm>

#include "tensor/coding.h"

namespace sluice::cuda {
namespace {

// `first` is any other matrix of the same tiles.
bool holds(Packing packing, const MatrixView& matrix, const MatrixView& first) {
  if (!is_coded(matrix.format)) return name_of(matrix.format) == name_of(packing);
  const Coding coding = coding_of(matrix);
  const bool linear = coding.levels == Levels::linear, unshifted = coding.shift == Coding::Shift::fixed;
  switch (packing) {
    case Packing::int4: return is_integer(matrix.format) && coding.bits == 4 && coding.span_cols >= kTileCols;
    case Packing::affine4: return linear && coding.bits <= 4 && coding.group_cols == kChunkCols;
    case Packing::table4:
      return unshifted && coding.bits <= 4 && coding.levels == coding_of(first).levels &&
             coding.zero == coding_of(first).zero;
    case Packing::int6: return linear && unshifted && coding.bits <= 6;
    case Packing::affine6: return linear && coding.bits <= 6;
    case Packing::int8: return unshifted && coding.group_cols == kChunkCols;
    default: return false;
  }
}

}  // namespace

Packing packing_of(std::span<const MatrixView* const> matrices) {
  for (auto i = static_cast<int>(Packing::fp8); i <= static_cast<int>(Packing::int8); ++i) {
    const auto fits = [&](const MatrixView* matrix) {
      return holds(static_cast<Packing>(i), *matrix, *matrices.front());
    };
    if (std::ranges::all_of(matrices, fits)) return static_cast<Packing>(i);
  }
  return Packing::bf16;
}

}  // namespace sluice::cuda
