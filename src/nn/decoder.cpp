#include "nn/decoder.h"

#include <cstring>

namespace sluice::nn {
namespace {

bool is_copy(const Matrix& matrix, const Matrix& table, float gain) {
  return matrix.codes != nullptr && table.codes != nullptr && matrix.format == table.format &&
         matrix.scales == nullptr && matrix.scale * gain == table.scale &&
         std::memcmp(matrix.codes, table.codes, table.code_bytes()) == 0;
}

Matrix head_matrix(const LmHead& head, const Matrix& table, float table_gain) {
  if (head.tied && !head.weights.has_matrix()) return table;
  Matrix own = head.weights.matrix({table.rows, table.cols});
  return head.tied && is_copy(own, table, table_gain) ? table : own;
}

}  // namespace

Program decoder(const Embedding& embedding, const std::vector<Layer>& layers, const RmsNorm& norm, const LmHead& head) {
  Program program;
  Matrix table = embedding.weights.matrix({embedding.vocab_size, embedding.width, MatrixUse::embedding});
  table.scale *= embedding.gain;
  Tensor x{&program, program.add_value(embedding.width, Role::residual)};
  program.ops.push_back({label_of(embedding.weights), op::Embed{table, x.value}});
  for (const Layer& layer : layers) x = layer(x);
  op::Head logits{norm(x).operand(), head_matrix(head, table, embedding.gain)};
  // A tied head shares the table, and so its gain.
  const float gain = head.gain / (logits.weight.name == table.name ? embedding.gain : 1);
  for (float& factor : logits.input.norm->scale) factor *= gain;
  program.ops.push_back({label_of(head.weights), std::move(logits)});
  return program;
}

}  // namespace sluice::nn
