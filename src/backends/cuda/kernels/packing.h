#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tensor/matrix.h"

// Weights on the GPU. A matrix is cut into strips of 16 rows and a strip into tiles of 64 columns, stored one after
// another. Within a tile, each lane's 16-byte loads are its own A fragments of four m16k16 products, which `mma` and
// `wgmma` share. Fragment rows g and g + 8 are the strip's rows 2g and 2g + 1, so a lane ends up with two neighbouring
// results: one store, or the gate and the up of one SwiGLU output.
namespace sluice::cuda {

constexpr int kStripRows = 16;
constexpr int kTileCols = 64;

// The last six hold the coded formats, with a scale for so many columns of a row.
enum class Packing : uint8_t {
  bf16,
  fp8,
  fp8_block,
  nvfp4,
  int4,     // 64, and a zero point
  affine4,  // 32, and an offset
  table4,   // 16, and any levels
  int6,     // 16
  affine6,  // 16, and an offset
  int8,     // 32
};

constexpr std::string_view name_of(Packing packing) {
  constexpr std::array kNames{"bf16",    "fp8",    "fp8_block", "nvfp4",   "int4",
                              "affine4", "table4", "int6",      "affine6", "int8"};
  return kNames[static_cast<size_t>(packing)];
}

// The smallest packing that holds all of these matrices. Any can be bf16.
Packing packing_of(std::span<const MatrixView* const> matrices);

inline Packing packing_of(const MatrixView& matrix) { return packing_of(std::array{&matrix}); }

// A table is the digits of a constant, in the order of Packing, since a kernel looks it up for every item.
SLUICE_PORTABLE constexpr int look_up(uint64_t table, Packing packing) {
  return static_cast<int>(table >> 4 * (static_cast<int>(Packing::int8) - static_cast<int>(packing)) & 0xF);
}

SLUICE_PORTABLE constexpr int tile_code_bytes(Packing packing) { return 256 * look_up(0x8'4'4'2'2'2'2'3'3'4, packing); }

// The scales of each pair of rows follow the codes.
SLUICE_PORTABLE constexpr int pair_scale_bytes(Packing packing) { return 4 * look_up(0x0'0'0'2'1'4'4'4'8'2, packing); }

// What all rows share comes last: a block's scale, or the levels.
SLUICE_PORTABLE constexpr int tile_bytes(Packing packing) {
  const bool shares = packing == Packing::fp8_block || packing == Packing::table4;
  return tile_code_bytes(packing) + kStripRows / 2 * pair_scale_bytes(packing) + (shares ? 16 : 0);
}

// One matrix, or several of one shape (experts) back to back.
struct PackedMatrix {
  std::byte* tiles = nullptr;
  float* row_scales = nullptr;  // applied to the results
  Packing packing = Packing::bf16;
  int strips = 0;
  int k_tiles = 0;
  int count = 1;

  SLUICE_PORTABLE int64_t strip_bytes() const { return int64_t{k_tiles} * tile_bytes(packing); }
  SLUICE_PORTABLE int64_t bytes() const { return strips * strip_bytes(); }

  SLUICE_PORTABLE PackedMatrix operator[](int index) const {
    return {tiles + index * bytes(), row_scales + int64_t{index} * strips * kStripRows, packing, strips, k_tiles};
  }
};

constexpr int kMaxPackSources = 4;

// Fills a packed matrix with the rows of its sources, one source after another or, for gate and up, alternating.
struct PackJob {
  PackedMatrix target;
  MatrixView sources[kMaxPackSources];
  int source_count = 0;
  bool interleave = false;
};

}  // namespace sluice::cuda
