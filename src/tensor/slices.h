#pragma once

#include "tensor/matrix.h"

// Parts of a matrix with its format and its exact values, but for a synthetic one's columns, which are drawn anew.
// Calling these reads nothing.
namespace sluice {

Matrix row_slice(const Matrix& whole, int first, int count);

// Not if that would part a block of codes, shift the groups that share a scale, or undo an act-order.
bool can_slice_columns(const Matrix& whole, int first, int count);

Matrix column_slice(const Matrix& whole, int first, int count);

}  // namespace sluice
