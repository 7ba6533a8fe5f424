#pragma once

#include "checkpoint/safetensors.h"
#include "tensor/matrix.h"

namespace sluice {

// The tensors of one module of integer weights, whose dtypes and shapes have been checked.
struct IntegerTensors {
  enum class Layout : uint8_t {
    awq,      // codes [cols, rows / 8] and zeros [groups, rows / 8], with a word's rows in the order 0 2 4 6 1 3 5 7
    gptq,     // codes [cols / n, rows] and zeros [groups, rows / n], n to a word; a zero is stored less one
    gptq_v2,  // the same, with zeros as they are
    packed,   // compressed-tensors: codes [rows, cols / n] and zeros [rows / n, groups]
    signed_bytes,  // compressed-tensors' int8: codes [rows, cols] and zeros [rows, groups]
  };

  Layout layout = Layout::packed;
  // The scales are [groups, rows] for AWQ and GPTQ, and otherwise [rows, groups] or one for all.
  StoredTensor codes, scales, zeros;
};

// Makes `matrix`, which has its format, sizes, scale_dtype, group_cols and any input_order, read from `tensors`.
void attach_integers(Matrix& matrix, IntegerTensors tensors);

}  // namespace sluice
