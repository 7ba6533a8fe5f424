#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/matrix.h"

// Weights on the GPU. A matrix is cut into strips of 16 rows and a strip into tiles of 64 columns, stored one after
// another. Within a tile, each lane's 16-byte loads are its own A fragments of four m16k16 products, which `mma` and
// `wgmma` share. Fragment rows g and g + 8 are the strip's rows 2g and 2g + 1, so a lane ends up with two neighbouring
// results: one store, or the gate and the up of one SwiGLU output.
namespace sluice::cuda {

constexpr int kStripRows = 16;
constexpr int kTileCols = 64;

enum class Packing : uint8_t { bf16, fp8, fp8_block, nvfp4 };

constexpr Packing packing_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::fp8: return Packing::fp8;
    case WeightFormat::fp8_block: return Packing::fp8_block;
    case WeightFormat::nvfp4: return Packing::nvfp4;
    default: return Packing::bf16;
  }
}

constexpr std::string_view name_of(Packing packing) {
  return std::array{"bf16", "fp8", "fp8_block", "nvfp4"}[static_cast<size_t>(packing)];
}

// A tile's scales follow its codes.
SLUICE_PORTABLE constexpr int tile_bytes(Packing packing) {
  switch (packing) {
    case Packing::bf16: return 2048;
    case Packing::fp8: return 1024;
    case Packing::fp8_block: return 1024 + 16;
    default: return 512 + 64;
  }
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
