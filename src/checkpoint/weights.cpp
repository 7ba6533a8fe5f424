#include "checkpoint/weights.h"

#include "base/error.h"
#include "tensor/rows.h"

namespace sluice {

Weights Weights::operator/(std::string_view child) const {
  Weights result(*checkpoint_);
  result.path_.reserve(path_.size() + 1 + child.size());
  result.path_.append(path_).append(path_.empty() ? "" : ".").append(child);
  return result;
}

// Some rows of a stored matrix, named as if they were stored at this path.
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

std::vector<Matrix> Weights::shards(std::string_view fused, const std::vector<Shard>& shards, int cols) const {
  std::optional<Matrix> whole;
  if (const Weights together = *this / fused; together.has_matrix()) {
    int rows = 0;
    for (const Shard& shard : shards) rows += shard.rows;
    whole = together.matrix({rows, cols});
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
  auto halves = shards("gate_up_proj", {{"gate_proj", shape.inner}, {"up_proj", shape.inner}}, shape.width);
  return {std::move(halves[0]), std::move(halves[1]), (*this / "down_proj").matrix({shape.width, shape.inner})};
}

std::vector<Weights::Mlp> Weights::experts(int count, const MlpShape& shape) const {
  const auto gate_up = checkpoint_->stack((*this / "gate_up_proj").path_, count, {2 * shape.inner, shape.width});
  const auto down = checkpoint_->stack((*this / "down_proj").path_, count, {shape.width, shape.inner});
  std::vector<Mlp> experts;
  experts.reserve(count);
  for (int e = 0; e < count; ++e) {
    const Weights expert = *this / e;
    if (gate_up && down) {
      experts.push_back({(expert / "gate_proj").slice(*gate_up, 2 * e * shape.inner, shape.inner),
                         (expert / "up_proj").slice(*gate_up, (2 * e + 1) * shape.inner, shape.inner),
                         (expert / "down_proj").slice(*down, e * shape.width, shape.width)});
    } else {
      experts.push_back(expert.mlp(shape));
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
