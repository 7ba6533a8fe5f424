#pragma once

#include <cstddef>

namespace sluice::cuda {

// Some of a GEMM's weights, which the blocks of a launch fetch into L2 where memory would otherwise idle.
struct Prefetch {
  static constexpr int kPieces = 32, kPieceBytes = 4096;  // of a block

  const std::byte* weights = nullptr;
  int spacing = 0;  // of the pieces, in bytes

  // For prefetch_until.
  int piece_cycles = 0;
  int gap_cycles = 0;  // from this launch's last products until the next asks for anything
};

}  // namespace sluice::cuda
