#pragma once

#include "backends/cuda/kernels/pipeline.cuh"
#include "backends/cuda/kernels/prefetch.h"

// Keeps memory busy from one launch to the next. One warp of each block does it, and each of its lanes has a piece.
namespace sluice::cuda {

// However many lanes fetch theirs, those are spread evenly, so every block that reads the weights gains alike.
__device__ __forceinline__ void prefetch_piece(const Prefetch& of) {
  const int64_t piece = blockIdx.x * Prefetch::kPieces + (__brev(lane_index()) >> 27);
  prefetch_to_l2(of.weights + piece * of.spacing, min(Prefetch::kPieceBytes, of.spacing));
}

__device__ __forceinline__ void prefetch_at_once(const Prefetch& of) {
  constexpr int kPieces = 12;
  if (of.weights && lane_index() < kPieces) prefetch_piece(of);
}

// At memory's own pace, until the block is `done`.
__device__ __forceinline__ void prefetch_until(const Prefetch& of, Barrier done) {
  int issued = 0;
  const long long start = clock64();
  for (bool ended = false; !ended && issued < Prefetch::kPieces; __nanosleep(60)) {
    ended = uniform(done.passed(0));
    const int due = uniform(static_cast<int>(clock64() - start) + (ended ? of.gap_cycles : 0)) / of.piece_cycles + 1;
    if (lane_index() >= issued && lane_index() < due) prefetch_piece(of);
    issued = due;
  }
}

}  // namespace sluice::cuda
