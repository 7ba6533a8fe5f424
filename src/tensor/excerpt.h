#pragma once

#include "tensor/matrix.h"

// Matrices that are made from another as a back end packs them. Calling these reads nothing.
namespace sluice {

// Some columns, with their exact values. Those past the matrix's end are zeros.
Matrix columns_of(const Matrix& matrix, int first, int count);

// The same product, as floats whose column c multiplies element (*order)[c] of the input, or c without an order.
Matrix reordered(const Matrix& matrix, const std::shared_ptr<const std::vector<int32_t>>& order);

// Each column times its factor, rounded to bf16.
Matrix scaled_columns(const Matrix& matrix, std::vector<float> factors);

// A lossy copy in about four bits a weight, without the rows [gap, gap + omitted).
Matrix coarsened(const Matrix& matrix, int gap = 0, int omitted = 0);

}  // namespace sluice
