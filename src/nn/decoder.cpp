#include "nn/decoder.h"

#include <cstring>

namespace sluice::nn {
namespace {

bool is_copy(const Matrix& matrix, const Matrix& table, float gain) {
  return matrix.codes != nullptr && table.codes != nullptr && matrix.format == table.format &&
         matrix.scales == nullptr && matrix.scale * gain == table.scale &&
         std::memcmp(matrix.codes, table.codes, table.code_bytes()) == 0;
}

}  // namespace

Branch Embedding::operator()(Program& program) const {
  Matrix table = weights.matrix({unused + rows, width, MatrixUse::embedding});
  if (unused > 0) table = weights.slice(table, unused, rows);
  table.scale *= gain;
  return {&program, width, label_of(weights), op::Embed{.table = std::move(table), .by = by}};
}

Tensor Layer::operator()(Tensor x) const {
  const auto before = [&](const std::optional<Norm>& norm) { return norm ? (*norm)(x) : Normed{x}; };
  const auto after = [](const std::optional<Norm>& norm, Branch result) {
    return norm ? (*norm)(std::move(result)) : std::move(result);
  };
  const Normed input = before(pre_mix);
  x = x + after(post_mix, mix(input));
  const bool beside = !pre_feed_forward && !post_feed_forward;
  return x + after(post_feed_forward, feed_forward(beside ? input : before(pre_feed_forward)));
}

std::pair<Matrix, float> LmHead::read(const Program& program) const {
  const Matrix& table = std::get<op::Embed>(program.ops.front().kind).table;
  if (!tied || weights.has_matrix()) {
    Matrix own = weights.matrix({table.rows, table.cols});
    if (!tied || !is_copy(own, table, table_gain)) return {std::move(own), gain};
  }
  return {table, gain / table_gain};  // it shares the table, and so its gain
}

void LmHead::operator()(Normed x) const {
  Program& program = *x.program;
  auto [matrix, factor] = read(program);
  if (x.norm) {
    multiply(x.norm->scale, factor);
  } else if (factor != 1) {
    auto& norm = std::get<op::Norm>(program.ops.back().kind);
    multiply(norm.scale, factor);
    multiply(norm.bias, factor);
  }
  program.ops.push_back({label_of(weights), op::Head{x.operand(), std::move(matrix), soft_cap}});
}

}  // namespace sluice::nn
