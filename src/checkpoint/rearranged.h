#pragma once

#include <string>

#include "checkpoint/safetensors.h"
#include "tensor/matrix.h"

// Matrices whose stored values only need moving, which is done as their rows are read.
namespace sluice {

// `stored` has its float format and the sizes that are wanted, but holds each run of `rows_each` rows transposed.
Matrix from_transposed(Matrix stored, int rows_each);

// MXFP4 as safetensors keep it: E2M1 codes, low nibble first, and apart from them an E8M0 scale for each 32.
Matrix from_mxfp4_arrays(std::string name, int rows, int cols, StoredTensor codes, StoredTensor scales);

// NVFP4 as ComfyUI keeps it: high nibble first, and the scales in cuBLAS's tiles of this many rows and groups.
constexpr int kScaleTileRows = 128, kScaleTileGroups = 4;
Matrix from_tiled_nvfp4(std::string name, int rows, int cols, StoredTensor codes, StoredTensor scales);

}  // namespace sluice
