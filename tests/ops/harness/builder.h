#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "runtime/program.h"

namespace sluice::test {

// One way in which a matrix can reach a back end.
struct Storage {
  std::string_view name;
  WeightFormat format = WeightFormat::bf16;
  std::optional<DType> scale_dtype;  // of stored scales, if it has any
  bool synthetic = false;
};

constexpr Storage kF32{"f32", WeightFormat::f32};
constexpr Storage kF16{"f16", WeightFormat::f16};
constexpr Storage kBf16{"bf16", WeightFormat::bf16};
constexpr Storage kFp8{"fp8", WeightFormat::fp8};
constexpr Storage kFp8Rows{"fp8_rows_f32", WeightFormat::fp8, DType::f32};
constexpr Storage kFp8RowsBf16{"fp8_rows_bf16", WeightFormat::fp8, DType::bf16};
constexpr Storage kFp8Blocks{"fp8_block_f32", WeightFormat::fp8_block, DType::f32};
constexpr Storage kFp8BlocksBf16{"fp8_block_bf16", WeightFormat::fp8_block, DType::bf16};
constexpr Storage kNvfp4{"nvfp4", WeightFormat::nvfp4, DType::fp8};

// The formats that published models have their large matrices in.
inline constexpr std::array kCommonStorages{kBf16, kFp8Rows, kFp8Blocks, kNvfp4};

constexpr Storage synthetic(WeightFormat format) {
  return {.name = name_of(format), .format = format, .synthetic = true};
}

class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  int below(int limit) { return static_cast<int>(next() % limit); }
  float between(float low, float high) { return low + (high - low) * static_cast<float>(next() >> 40) * 0x1p-24F; }
  float normal() { return between(-1, 1) + between(-1, 1) + between(-1, 1); }
  std::vector<float> several(int count, float low, float high);

 private:
  uint64_t next() { return random_bits(seed_, counter_++); }

  uint64_t seed_;
  uint64_t counter_ = 0;
};

// Records a tiny program on seeded random weights. Every value is kept.
class Builder {
 public:
  struct Projection {
    std::vector<Matrix> shards;
    Role role = Role::linear_output;
  };

  // Stored codes and scales start at odd addresses, as they may in a checkpoint. `gain` is the root mean square of the
  // result for an input whose own is 1.
  Matrix matrix(const Storage& storage, int rows, int cols, float gain = 1);
  Matrix bf16_matrix(int rows, int cols, const std::function<float(int, int)>& weight);
  Matrix raw_matrix(MatrixView view, const std::vector<uint8_t>& codes, const std::vector<uint8_t>& scales);

  // Rows that every dtype holds exactly: a single `value` at the token's index modulo the width.
  Matrix one_hot_table(int vocab, int width, float value = 1);

  // With this table and these projections, mixers get inputs that are the same in every precision.
  Matrix two_hot_table();
  Matrix exact_projection(int rows);

  op::RmsNorm norm(int width) { return {random.several(width, 0.5F, 1.5F), 1e-6F}; }
  op::Operand normed(Value value) { return {value, norm(program.info(value).width)}; }

  Value embed(Matrix table);
  Value embed(int vocab, int width) { return embed(matrix(kBf16, vocab, width, std::sqrt(width * 1.0F))); }
  std::vector<Value> linears(op::Operand input, std::vector<Projection> projections);
  Value linear(op::Operand input, Matrix weight, Role role = Role::linear_output);
  Value add_linear(Value residual, op::Operand input, Matrix weight);
  Value swiglu(op::Operand input, Matrix gate, Matrix up);
  Value add_mlp(Value residual, const Storage& storage, int width);
  void head(op::Operand input, Matrix weight);

  // These return an op with random parameters, to be changed at will and then passed to `add`.
  op::Attention attention(Value qkv, const op::Attention::Shape& shape);
  op::GatedDelta gated_delta(const std::vector<Value>& qkv_z_gates, const op::GatedDelta::Shape& shape);
  op::Moe::Expert expert(const Storage& storage, int hidden, int width);

  Value add(op::Attention attention);
  Value add(op::GatedDelta delta);
  Value add(op::Moe moe);
  Value add(op::LatentAttention attention);
  Value add(op::Norm norm, Role role);
  Value add(op::Features features, int width);

  Program program;
  Random random{1};

 private:
  Value value(int width, Role role);
  std::string next_name() { return "matrix" + std::to_string(matrices_++); }

  template <typename Kind>
  Value record(const char* label, Kind op, int width, Role role);

  int matrices_ = 0;
};

constexpr int qkv_width(const op::Attention::Shape& shape) {
  return ((shape.gated ? 2 : 1) * shape.heads + 2 * shape.kv_heads) * shape.head_dim;
}

constexpr op::GatedDelta::Shape delta_shape(int key_heads, int value_heads) {
  return {.key_heads = key_heads, .value_heads = value_heads, .key_dim = 128, .value_dim = 128, .conv_width = 4};
}

constexpr op::GatedDelta::Shape mamba_shape(int groups, int heads, int head_dim = 64) {
  return {.key_heads = groups, .value_heads = heads, .key_dim = 128, .value_dim = head_dim, .conv_width = 4};
}

constexpr op::LatentAttention::Shape latent_shape(int heads) {
  return {.heads = heads, .key_dim = 128, .shared_dim = 64, .value_dim = 128, .latent_dim = 512};
}

}  // namespace sluice::test
