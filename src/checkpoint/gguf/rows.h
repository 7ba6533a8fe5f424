#pragma once

#include "checkpoint/gguf/file.h"

namespace sluice::gguf {

// Some rows of a tensor, and how the converter ordered them.
struct Part {
  Tensor tensor;
  int first_row = 0;
  int rows = 0;
  Shuffle row_order, column_order;
};

// The part in the model's order: a view of the file where that is enough, and otherwise with a RowSource.
Matrix matrix_of(const Part& part, std::shared_ptr<const File> file, std::string name);

// All of a small tensor. Throws Error if a value is not finite.
std::vector<float> finite_values(const Tensor& tensor, const std::shared_ptr<const File>& file,
                                 const std::string& name);

// Latent attention's kv_b_proj, from each head's keys, which are transposed, and its values. The keys' blocks then lie
// across the rows, so quantised weights are decoded and rounded to bf16.
Matrix joined_by_head(Matrix keys, Matrix values, int heads);

// The first half of the rows less the second.
Matrix difference_of_halves(Matrix both);

}  // namespace sluice::gguf
