#pragma once

#include "backends/cuda/kernels/packing.h"
#include "backends/cuda/kernels/tensor_core.cuh"
#include "tensor/coding.h"

// A codec writes and reads one packing. Both directions work on one lane's share of one tile.
namespace sluice::cuda {

// Two neighbouring rows of a source, which a lane packs.
struct RowPair {
  const MatrixView* source[2];  // null past the matrix's end
  int row[2];
  int first_col;
  const Chunk* chunks;  // of a coded source: the two of each row

  __device__ const Chunk& chunk(int step, int which) const { return chunks[2 * which + step / 2]; }

  // Where half `half` of register `index` of the fragment for `step` comes from.
  __device__ int col(int step, int index, int half) const {
    return first_col + 16 * step + 8 * (index / 2) + 2 * (lane_index() % 4) + half;
  }

  __device__ uint32_t code(int step, int index, int half) const {
    return source[index % 2] ? source[index % 2]->code(row[index % 2], col(step, index, half)) : 0;
  }

  __device__ float group_scale(int step, int which) const {
    return source[which] ? source[which]->group_scale(row[which], first_col + 16 * step) : 0;
  }
};

__device__ __forceinline__ uint32_t multiply_pair(uint32_t pair, __nv_bfloat162 factors) {
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(pair), factors);
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ __forceinline__ __nv_bfloat162 as_pair(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

// A codec's `load` takes the address of the lane's first 16 bytes of a tile, and this distance from there to its
// scales.
__device__ __forceinline__ int distance_to_scales(Packing packing) {
  return tile_code_bytes(packing) + lane_index() / 4 * pair_scale_bytes(packing) - 16 * lane_index();
}

template <Packing kPacking>
struct Codec;

}  // namespace sluice::cuda
