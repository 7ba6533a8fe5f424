#pragma once

#include "tensor/matrix.h"

namespace sluice {

// Runs of `length` rows. The first starts at row `first`, and each of the others `stride` rows after the one before.
struct RowRuns {
  int first = 0, length = 0, stride = 0;
};

// These rows as a matrix of their own, in the same format. Calling it reads nothing.
Matrix rows_of(const Matrix& whole, const RowRuns& runs);

}  // namespace sluice
