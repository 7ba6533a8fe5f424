#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace sluice {

// A path in a checkpoint's tree of modules, such as model.layers.3.self_attn. It hides how the weights there are
// stored, and each of them can be read once.
class Weights {
 public:
  struct Shard {
    std::string_view name;
    int rows = 0;
  };

  struct Mlp {
    Matrix gate, up, down;
  };

  // How an MLP is stored.
  struct MlpLayout {
    std::string_view gate = "gate_proj";  // empty if it has none
    std::string_view up = "up_proj", down = "down_proj";
    bool transposed = false;   // as MatrixSpec has it; of experts, only if they are stacked
    bool interleaved = false;  // in a stack, rows of the gate and of up take turns
  };

  static constexpr MlpLayout kNumbered{"w1", "w3", "w2", false, false};

  struct MlpShape {
    int width = 0;  // of its input and output
    int inner = 0;
    MlpLayout layout;
  };

  struct CacheScales {
    float key = 1, value = 1;
  };

  explicit Weights(Checkpoint& checkpoint) : checkpoint_(&checkpoint) {}

  Weights operator/(std::string_view child) const;
  Weights operator/(int index) const { return *this / std::to_string(index); }
  const std::string& path() const { return path_; }

  bool has_matrix() const { return checkpoint_->has_matrix(path_); }
  Matrix matrix(const MatrixSpec& spec) const { return checkpoint_->matrix(path_, spec); }
  std::vector<float> vector(const VectorSpec& spec) const { return checkpoint_->vector(path_, spec); }
  void skip() const { checkpoint_->skip(path_); }

  // Children that project one input, stored one by one or together as the child `fused`.
  std::vector<Matrix> shards(std::string_view fused, const std::vector<Shard>& shards, int cols,
                             bool transposed = false) const;

  Mlp mlp(const MlpShape& shape) const;

  // The MLPs at 0, 1, ..., stored one by one or stacked.
  std::vector<Mlp> experts(int count, const MlpShape& shape) const;

  // What an attention module was calibrated to divide its keys and values by in a narrow cache.
  CacheScales cache_scales() const;

  // Some rows of a stored matrix, named as if they were stored at this path.
  Matrix slice(const Matrix& whole, int first_row, int rows) const;

 private:
  Checkpoint* checkpoint_;
  std::string path_;
};

}  // namespace sluice
