#include "checkpoint/weights.h"

#include "base/error.h"
#include "tensor/row_runs.h"
#include "tensor/rows.h"

namespace sluice {

Weights Weights::operator/(std::string_view child) const {
  Weights result(*checkpoint_);
  result.path_.reserve(path_.size() + 1 + child.size());
  result.path_.append(path_).append(path_.empty() ? "" : ".").append(child);
  return result;
}

Matrix Weights::slice(const Matrix& whole, int first_row, int rows) const {
  if (whole.format == WeightFormat::fp8_block && first_row % kFp8Block != 0) {
    fail("{} cannot be split, since {} starts inside a block of scales; use a release that stores them apart",
         whole.name, path_);
  }
  Matrix part = whole;
  static_cast<MatrixView&>(part) = slice_rows(whole, first_row, rows);
  part.name = path_;
  return part;
}

std::vector<Matrix> Weights::shards(std::string_view fused, const std::vector<Shard>& shards, int cols,
                                    bool transposed) const {
  std::optional<Matrix> whole;
  if (const Weights together = *this / fused; together.has_matrix()) {
    int rows = 0;
    for (const Shard& shard : shards) rows += shard.rows;
    whole = together.matrix({.rows = rows, .cols = cols, .transposed = transposed});
  }
  std::vector<Matrix> matrices;
  int first_row = 0;
  for (const Shard& shard : shards) {
    const Weights child = *this / shard.name;
    matrices.push_back(whole ? child.slice(*whole, first_row, shard.rows) : child.matrix({shard.rows, cols}));
    first_row += shard.rows;
  }
  return matrices;
}

Weights::Mlp Weights::mlp(const MlpShape& shape) const {
  const MlpLayout& names = shape.layout;
  auto halves = names.gate.empty()
                    ? std::vector{Matrix(), (*this / names.up).matrix({shape.inner, shape.width})}
                    : shards("gate_up_proj", {{names.gate, shape.inner}, {names.up, shape.inner}}, shape.width);
  return {std::move(halves[0]), std::move(halves[1]), (*this / names.down).matrix({shape.width, shape.inner})};
}

std::vector<Weights::Mlp> Weights::experts(int count, const MlpShape& shape) const {
  const auto stack = [&](std::string_view name, int rows, int cols) {
    return checkpoint_->stack((*this / name).path_, count,
                              {.rows = rows, .cols = cols, .transposed = shape.layout.transposed});
  };
  const bool gated = !shape.layout.gate.empty();
  const int inner = shape.inner, rows = gated ? 2 * inner : inner;
  const auto first = stack(gated ? "gate_up_proj" : "up_proj", rows, shape.width);
  const auto down = stack("down_proj", shape.width, inner);
  std::vector<Mlp> experts;
  experts.reserve(count);
  for (int e = 0; e < count; ++e) {
    const Weights expert = *this / e;
    if (!first || !down) {
      experts.push_back(expert.mlp(shape));
      continue;
    }
    Mlp& mlp = experts.emplace_back(Mlp{.down = (expert / "down_proj").slice(*down, e * shape.width, shape.width)});
    if (shape.layout.interleaved) {
      const Matrix pairs = (expert / "gate_up_proj").slice(*first, e * rows, rows);
      mlp.gate = rows_of(pairs, {0, 1, 2});
      mlp.up = rows_of(pairs, {1, 1, 2});
    } else {
      if (gated) mlp.gate = (expert / "gate_proj").slice(*first, e * rows, inner);
      mlp.up = (expert / "up_proj").slice(*first, (e + 1) * rows - inner, inner);
    }
  }
  return experts;
}

Weights::CacheScales Weights::cache_scales() const {
  // compressed-tensors stores them in the module, and ModelOpt in its projections.
  const auto either = [&](std::string_view own, std::string_view in_projection) {
    const std::optional<float> scale = checkpoint_->scale((*this / own).path_);
    return scale ? *scale : checkpoint_->scale((*this / in_projection).path_).value_or(1);
  };
  return {either("k_scale", "k_proj.k_scale"), either("v_scale", "v_proj.v_scale")};
}

}  // namespace sluice
