#pragma once

#include "backends/reference/ops.h"

// The ops of convolutional networks, each on the rows of one sequence back to back.
namespace sluice::reference {

Row filtered(const op::Convolution& op, const Row& input);  // without the residual
Row filtered(const op::GroupNorm& op, const Row& input);
Row filtered(const op::Snake& op, const Row& input);

}  // namespace sluice::reference
