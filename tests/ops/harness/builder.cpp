#include "ops/harness/builder.h"

#include <algorithm>
#include <utility>

namespace sluice::test {
namespace {

constexpr int kExactWidth = 64;

void append_bits(std::vector<uint8_t>& bytes, uint32_t bits, int count) {
  for (int i = 0; i < count; ++i) bytes.push_back(static_cast<uint8_t>(bits >> (8 * i)));
}

void append_float(std::vector<uint8_t>& bytes, DType dtype, float value) {
  append_bits(bytes, dtype == DType::f32 ? bits_of(value) : to_bf16(value), size_of(dtype));
}

// Truncates, and takes only values within f16's range.
uint32_t f16_bits(float value) { return (bits_of(value) >> 16 & 0x8000U) | bits_of(std::abs(value) * 0x1p-112F) >> 13; }

// Mostly large, as a quantiser leaves them, but of any finite magnitude.
uint8_t fp8_magnitude(Random& random) {
  return static_cast<uint8_t>(random.below(8) == 0 ? random.below(0x7F) : 0x60 + random.below(0x1F));
}

}  // namespace

std::vector<float> Random::several(int count, float low, float high) {
  std::vector<float> values(count);
  for (float& value : values) value = between(low, high);
  return values;
}

Matrix Builder::raw_matrix(MatrixView view, const std::vector<uint8_t>& codes, const std::vector<uint8_t>& scales) {
  const size_t scales_start = 1 + round_up(codes.size(), 2);
  const auto bytes = std::make_shared<std::vector<uint8_t>>(scales_start + scales.size());
  std::ranges::copy(codes, bytes->data() + 1);
  std::ranges::copy(scales, bytes->data() + scales_start);
  const auto* start = reinterpret_cast<const std::byte*>(bytes->data());
  view.codes = start + 1;
  view.scales = scales.empty() ? nullptr : start + scales_start;
  return {view, next_name(), bytes};
}

Matrix Builder::matrix(const Storage& storage, int rows, int cols, float gain) {
  constexpr float kFp8Rms = 190;  // of fp8_magnitude
  constexpr float kE2m1Rms = 2.93F;
  const float rms = gain / std::sqrt(static_cast<float>(cols));
  if (storage.synthetic) return synthetic_matrix(next_name(), storage.format, rows, cols, rms);

  MatrixView view{
      .format = storage.format, .scale_dtype = storage.scale_dtype.value_or(DType::f32), .rows = rows, .cols = cols};
  std::vector<uint8_t> codes;
  while (std::ssize(codes) < view.code_bytes()) {
    switch (storage.format) {
      case WeightFormat::f32: append_float(codes, DType::f32, rms * random.normal()); break;
      case WeightFormat::f16: append_bits(codes, f16_bits(rms * random.normal()), 2); break;
      case WeightFormat::bf16: append_float(codes, DType::bf16, rms * random.normal()); break;
      case WeightFormat::nvfp4: append_bits(codes, random.below(256), 1); break;
      default: append_bits(codes, fp8_magnitude(random) | (random.between(-1, 1) < 0 ? 0x80U : 0), 1);
    }
  }

  std::vector<uint8_t> scales;
  if (storage.format == WeightFormat::nvfp4) {
    while (std::ssize(scales) < view.scale_count()) scales.push_back(static_cast<uint8_t>(0x70 + random.below(0xF)));
    view.scale = rms / kE2m1Rms / 270;
  } else if (storage.scale_dtype) {
    const int64_t count = storage.format == WeightFormat::fp8 ? rows : view.scale_count();
    for (int64_t i = 0; i < count; ++i) {
      append_float(scales, view.scale_dtype, rms / kFp8Rms * random.between(0.6F, 1.3F));
    }
  } else if (storage.format == WeightFormat::fp8) {
    view.scale = rms / kFp8Rms;
  }
  return raw_matrix(view, codes, scales);
}

Matrix Builder::bf16_matrix(int rows, int cols, const std::function<float(int, int)>& weight) {
  std::vector<uint8_t> codes;
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < cols; ++c) append_float(codes, DType::bf16, weight(r, c));
  }
  return raw_matrix({.rows = rows, .cols = cols}, codes, {});
}

Matrix Builder::one_hot_table(int vocab, int width, float value) {
  return bf16_matrix(vocab, width, [&](int token, int c) { return c == token % width ? value : 0; });
}

Matrix Builder::two_hot_table() {
  return bf16_matrix(16 * kExactWidth, kExactWidth, [](int token, int c) {
    const int second = (token + 1 + token / kExactWidth) % kExactWidth;
    return c == token % kExactWidth ? 1.0F : c == second ? -1.0F : 0.0F;
  });
}

Matrix Builder::exact_projection(int rows) {
  // The difference of two such weights has at most 8 significant bits, and a root mean square of 1.
  return bf16_matrix(rows, kExactWidth, [&](int, int) { return std::round(random.normal() * 22.6F) / 32; });
}

Value Builder::value(int width, Role role) {
  const Value added = program.add_value(width, role);
  program.values.back().kept = true;
  return added;
}

template <typename Kind>
Value Builder::record(const char* label, Kind op, int width, Role role) {
  const Value output = op.output = value(width, role);
  program.ops.push_back({label + std::to_string(program.ops.size()), std::move(op)});
  return output;
}

Value Builder::embed(Matrix table) {
  const int width = table.cols;
  return record("embed", op::Embed{std::move(table)}, width, Role::residual);
}

std::vector<Value> Builder::linears(op::Operand input, std::vector<Projection> projections) {
  op::Linear linear{.input = std::move(input)};
  std::vector<Value> outputs;
  for (Projection& projection : projections) {
    int width = 0;
    for (const Matrix& shard : projection.shards) width += shard.rows;
    outputs.push_back(value(width, projection.role));
    linear.outputs.push_back({std::move(projection.shards), outputs.back()});
  }
  program.ops.push_back({"linear" + std::to_string(program.ops.size()), std::move(linear)});
  return outputs;
}

Value Builder::linear(op::Operand input, Matrix weight, Role role) {
  return linears(std::move(input), {{{std::move(weight)}, role}}).front();
}

Value Builder::add_linear(Value residual, op::Operand input, Matrix weight) {
  const Value sum = linear(std::move(input), std::move(weight), Role::residual);
  std::get<op::Linear>(program.ops.back().kind).residual = residual;
  return sum;
}

Value Builder::swiglu(op::Operand input, Matrix gate, Matrix up) {
  const int width = gate.rows;
  return record("swiglu", op::SwiGlu{std::move(input), std::move(gate), std::move(up)}, width, Role::activation);
}

Value Builder::add_mlp(Value residual, const Storage& storage, int width) {
  const op::Moe::Expert mlp = expert(storage, program.info(residual).width, width);
  return add_linear(residual, {swiglu(normed(residual), mlp.gate, mlp.up)}, mlp.down);
}

void Builder::head(op::Operand input, Matrix weight) {
  program.ops.push_back({"head", op::Head{std::move(input), std::move(weight)}});
}

op::Attention Builder::attention(Value qkv, const op::Attention::Shape& shape) {
  // Scores that spread twice as far as usual keep single keys visible in a long context.
  op::Attention attention{.qkv = qkv, .shape = shape, .score_scale = 2 / std::sqrt(shape.head_dim * 1.0F)};
  const int pairs = shape.gated ? shape.head_dim / 8 : shape.head_dim / 2;  // as in Qwen3.5 and in Llama
  for (int j = 0; j < pairs; ++j) attention.frequencies.push_back(static_cast<float>(std::pow(1e4, -1.0 * j / pairs)));
  return attention;
}

op::GatedDelta Builder::gated_delta(const std::vector<Value>& qkv_z_gates, const op::GatedDelta::Shape& shape) {
  op::GatedDelta delta{.qkv = qkv_z_gates[0],
                       .z = qkv_z_gates[1],
                       .gates = qkv_z_gates[2],
                       .shape = shape,
                       .conv = random.several(shape.channels() * shape.conv_width, -1, 1),
                       .dt_bias = random.several(shape.value_heads, -1, 1),
                       .norm = norm(shape.value_dim)};
  // Heads remember from a few tokens to several hundred.
  for (int head = 0; head < shape.value_heads; ++head) delta.decay_rate.push_back(std::ldexp(0.004F, head * 3 % 8));
  // So large an epsilon lets the size of S q show in the output, and keeps the norm from magnifying rounding errors.
  delta.norm.eps = 1e-4F;
  return delta;
}

op::Moe::Expert Builder::expert(const Storage& storage, int hidden, int width) {
  // Each shard gets a different scale.
  const float gain = random.between(0.8F, 1.2F);
  return {matrix(storage, width, hidden, gain), matrix(storage, width, hidden, 0.7F / gain),
          matrix(storage, hidden, width, 3 * gain)};
}

Value Builder::add(op::Attention attention) {
  const int width = attention.shape.heads * attention.shape.head_dim;
  return record("attention", std::move(attention), width, Role::linear_input);
}

Value Builder::add(op::GatedDelta delta) {
  const int width = delta.shape.value_heads * delta.shape.value_dim;
  return record("delta", std::move(delta), width, Role::linear_input);
}

Value Builder::add(op::Moe moe) {
  const int width = moe.experts.front().down.rows;
  return record("moe", std::move(moe), width, Role::residual);
}

Value Builder::add(op::LatentAttention attention) {
  const int width = attention.shape.heads * attention.shape.value_dim;
  return record("latent", std::move(attention), width, Role::linear_input);
}

Value Builder::add(op::Norm norm, Role role) {
  const int width = program.info(norm.source).width;
  return record("norm", std::move(norm), width, role);
}

Value Builder::add(op::Features features, int width) { return record("features", features, width, Role::residual); }

}  // namespace sluice::test
