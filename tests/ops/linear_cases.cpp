#include "base/format.h"
#include "ops/harness/scenario.h"

namespace sluice::test {
namespace {

using enum WeightFormat;

constexpr int kVocab = 37;

Scenario swept(const Builder& b, const Tolerance& tolerance = {}, const std::vector<int>& rows = all_row_counts()) {
  Scenario scenario{b.program, Script(b.program), tolerance};
  scenario.script.sweep(rows);
  return scenario;
}

// 208 x 320 is a grid of 2 x 3 blocks whose last row and column are partial.
Scenario plain(const Storage& storage) {
  Builder b;
  b.linear({b.embed(kVocab, 320)}, b.matrix(storage, 208, 320));
  return swept(b);
}

Scenario normed(const Storage& storage) {
  Builder b;
  b.linear(b.normed(b.embed(b.matrix(kBf16, kVocab, 256, 100))), b.matrix(storage, 384, 256));
  return swept(b);
}

// The second norm reads what a projection with a residual wrote.
Scenario residual(const Storage& storage) {
  Builder b;
  const Value x = b.embed(kVocab, 192);
  const Value inner = b.linear(b.normed(x), b.matrix(kBf16, 640, 192), Role::linear_input);
  b.linear(b.normed(b.add_linear(x, {inner}, b.matrix(storage, 192, 640, 2))), b.matrix(kBf16, 64, 192));
  return swept(b, {.roundings = 8});
}

Scenario shaped(const Storage& storage, int rows, int cols) {
  Builder b;
  b.linear(b.normed(b.embed(11, cols)), b.matrix(storage, rows, cols));
  return swept(b, {.roundings = 5}, few_row_counts());
}

Scenario embedding(const Storage& storage) {
  Builder b;
  b.embed(b.matrix(storage, 301, 192));
  return swept(b, {.roundings = 3, .elementwise = true}, {1, 5, 300});
}

Scenario large_epsilon() {
  Builder b;
  op::Operand input = b.normed(b.embed(kVocab, 128));
  input.norm->eps = 3;
  b.linear(input, b.matrix(kBf16, 64, 128));
  return swept(b, {}, few_row_counts());
}

Scenario normed_with_residual() {
  Builder b;
  Value x = b.embed(kVocab, 128);
  for (int i = 0; i < 3; ++i) x = b.add_linear(x, b.normed(x), b.matrix(kBf16, 128, 128));
  return swept(b, {.roundings = 8});
}

Scenario shard_scales(const Storage& storage) {
  Builder b;
  b.linears(b.normed(b.embed(kVocab, 256)),
            {{{b.matrix(storage, 256, 256, 0.7F), b.matrix(storage, 64, 256, 1.3F), b.matrix(storage, 64, 256, 1)},
              Role::attention_activation}});
  return swept(b, {.roundings = 5});
}

Scenario mixed_shards() {
  Builder b;
  b.linears(b.normed(b.embed(kVocab, 256)),
            {{{b.matrix(kNvfp4, 128, 256), b.matrix(kFp8, 64, 256), b.matrix(kBf16, 32, 256),
               b.matrix(kFp8Blocks, 160, 256), b.matrix(kF16, 16, 256), b.matrix(kF32, 48, 256)}}});
  return swept(b, {.roundings = 5});
}

// The input projections of a delta net.
Scenario several_outputs(const Storage& storage, const Storage& gates, int heads, DType z = DType::bf16) {
  Builder b;
  b.linears(b.normed(b.embed(kVocab, 256)),
            {{{b.matrix(storage, 384, 256)}, Role::gdn_input},
             {{b.matrix(storage, 128, 256)}, Role::gdn_output},
             {{b.matrix(gates, heads, 256), b.matrix(gates, heads, 256)}, Role::gdn_gates}});
  Scenario scenario = swept(b, {.roundings = 5});
  scenario.gpu_precision = {{Role::gdn_output, z}};
  return scenario;
}

Scenario odd_widths() {
  Builder b;
  b.linears({b.embed(kVocab, 128)},
            {{{b.matrix(kBf16, 1, 128)}},
             {{b.matrix(kBf16, 3, 128), b.matrix(kNvfp4, 17, 128), b.matrix(kFp8Rows, 51, 128)}},
             {{b.matrix(kBf16, 129, 128)}}});
  return swept(b, {.roundings = 5});
}

// With one-hot inputs each output is a single weight, however small.
Scenario single_weights(const MatrixView& view, const std::vector<uint8_t>& codes, const std::vector<uint8_t>& scales) {
  Builder b;
  b.linear({b.embed(b.one_hot_table(view.cols, view.cols))}, b.raw_matrix(view, codes, scales));
  return swept(b, {.roundings = 3, .elementwise = true}, few_row_counts());
}

Scenario every_nvfp4_scale(int sign) {
  const MatrixView view{.format = nvfp4, .scale_dtype = DType::fp8, .rows = 128, .cols = 64, .scale = 0.003F};
  std::vector<uint8_t> codes(view.code_bytes());
  std::vector<uint8_t> scales(view.scale_count());
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<uint8_t>(i % 8 * 0x22 + 0x10);
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = static_cast<uint8_t>(sign | i % 0x7F);
  return single_weights(view, codes, scales);
}

Scenario every_fp8_code() {
  const MatrixView view{.format = fp8, .rows = 256, .cols = 64, .scale = 0.003F};
  std::vector<uint8_t> codes(view.code_bytes());
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<uint8_t>(i % 0x7F | (i / 0x7F % 2) << 7);
  return single_weights(view, codes, {});
}

Scenario swiglu(const Storage& gate, const Storage& up, int width, bool norm = true) {
  Builder b;
  const Value x = b.embed(kVocab, 256);
  b.swiglu(norm ? b.normed(x) : op::Operand{x}, b.matrix(gate, width, 256, 1.3F), b.matrix(up, width, 256, 0.6F));
  return swept(b, {.roundings = 16});
}

// Gates of several hundred overflow a careless exponential.
Scenario saturated_swiglu() {
  Builder b;
  b.swiglu({b.embed(b.one_hot_table(64, 64))}, b.matrix(kBf16, 128, 64, 1000), b.matrix(kBf16, 128, 64));
  return swept(b, {}, few_row_counts());
}

Scenario mlp(const Storage& storage, int hidden, int width) {
  Builder b;
  b.add_mlp(b.embed(11, hidden), storage, width);
  return swept(b, {.roundings = 16}, few_row_counts());
}

Matrix with_fp8_inputs(Matrix matrix) {
  matrix.input_rounding = InputRounding::fp8_token;
  return matrix;
}

// FP8 holds one-hot inputs exactly, so a wrong column or scale cannot hide in the rounding.
Scenario fp8_single_weights(const Storage& storage) {
  Builder b;
  b.linear({b.embed(b.one_hot_table(384, 384, 3))}, with_fp8_inputs(b.matrix(storage, 400, 384)));
  return swept(b, {.roundings = 3}, {300, 1100});
}

Scenario fp8_zero_block() {
  const MatrixView view{.format = fp8_block, .scale_dtype = DType::bf16, .rows = 128, .cols = 384};
  std::vector<uint8_t> codes(view.code_bytes());
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<uint8_t>(0x30 + i % 23);
  Builder b;
  b.linear({b.embed(b.one_hot_table(384, 384))},
           with_fp8_inputs(b.raw_matrix(view, codes, {0x80, 0x3F, 0, 0, 0x40, 0xBE})));
  return swept(b, {.roundings = 3}, {3, 1100});
}

// A delta net's projections, whose gates stay bf16, then an MLP.
Scenario fp8_layer(const Storage& storage, int hidden, int width, const std::vector<int>& rows = {64, 130, 300, 1100}) {
  Builder b;
  const auto matrix = [&](int rows, int cols) { return with_fp8_inputs(b.matrix(storage, rows, cols)); };
  const Value x = b.embed(11, hidden);
  b.linears(b.normed(x), {{{matrix(384, hidden)}, Role::gdn_input},
                          {{matrix(128, hidden)}, Role::gdn_output},
                          {{b.matrix(kBf16, 6, hidden), b.matrix(kBf16, 6, hidden)}, Role::gdn_gates}});
  const Value inner = b.swiglu(b.normed(x), matrix(width, hidden), matrix(width, hidden));
  b.linear(b.normed(b.add_linear(x, {inner}, matrix(hidden, width))), b.matrix(kBf16, 64, hidden));
  const bool lossy = storage.format == nvfp4;
  Scenario scenario = swept(b, {.roundings = lossy ? 8.0 : 6.0, .coarsest = Role::fp8_prefill}, rows);
  if (lossy) scenario.gpu_precision = {{Role::nvfp4_prefill, DType::fp8}};
  return scenario;
}

}  // namespace

Cases tiling_cases() {
  const auto block = [](WeightFormat format) {
    Builder b;
    b.add_mlp(b.embed(11, 512), synthetic(format), 1280);
    return swept(b, {.roundings = 16}, {7, 14, 30, 270});
  };
  return {{"nvfp4", [=] { return block(nvfp4); }},
          {"q8_0", [=] { return block(q8_0); }},
          {"fp8_inputs", [] { return fp8_layer(kFp8Blocks, 256, 1280, {270}); }}};
}

Cases linear_cases() {
  Cases cases{
      {"large_epsilon", large_epsilon},
      {"normed_with_residual", normed_with_residual},
      {"mixed_shards", mixed_shards},
      {"odd_widths", odd_widths},
      {"outputs_with_f32_z", [] { return several_outputs(kFp8, kBf16, 48, DType::f32); }, true},
      {"outputs_all_nvfp4", [] { return several_outputs(kNvfp4, kNvfp4, 6); }},
      {"every_nvfp4_scale", [] { return every_nvfp4_scale(0); }},
      {"every_negative_nvfp4_scale", [] { return every_nvfp4_scale(0x80); }},
      {"every_fp8_code", every_fp8_code},
      {"fp8_inputs_zero_block", fp8_zero_block},
      {"swiglu_without_norm", [] { return swiglu(kBf16, kBf16, 64, false); }},
      {"swiglu_of_two_formats", [] { return swiglu(kNvfp4, kFp8, 192); }},
      {"swiglu_saturated", saturated_swiglu},
  };
  const auto add = [&](const char* kind, const Storage& storage, const std::function<Scenario(const Storage&)>& make,
                       bool gpu_only = false) {
    cases.push_back({format("{}_{}{}", kind, storage.synthetic ? "synthetic_" : "", storage.name),
                     [=] { return make(storage); }, gpu_only});
  };
  for (const Storage& storage : {kF32, kF16, kBf16, kFp8, kFp8Rows, kFp8RowsBf16, kFp8Blocks, kFp8BlocksBf16, kNvfp4}) {
    add("plain", storage, plain);
    add("normed", storage, normed);
  }
  for (const WeightFormat format : {f32, f16, bf16, fp8, fp8_block, nvfp4}) add("plain", synthetic(format), plain);
  for (const Storage& storage : {kF32, kF16, kBf16, synthetic(bf16)}) add("embed", storage, embedding);
  for (const Storage& storage : {kFp8, kFp8Rows, kFp8BlocksBf16})
    add("fp8_inputs_one_hot", storage, fp8_single_weights);
  for (const Storage& storage : {kFp8Rows, kFp8Blocks, kNvfp4}) {
    add(
        "fp8_inputs", storage, [](const Storage& s) { return fp8_layer(s, 256, 640); }, true);
    add(
        "fp8_inputs_5120x17408", synthetic(storage.format), [](const Storage& s) { return fp8_layer(s, 5120, 17408); },
        true);
  }
  for (const Storage& storage : kCommonStorages) {
    add("residual", storage, residual);
    add("shard_scales", storage, shard_scales);
    add("outputs", storage, [](const Storage& s) { return several_outputs(s, kBf16, 6); });
    add("64x64", storage, [](const Storage& s) { return shaped(s, 64, 64); });
    add("128x4160", storage, [](const Storage& s) { return shaped(s, 128, 4160); });
    add("2112x128", storage, [](const Storage& s) { return shaped(s, 2112, 128); });
    add("swiglu", storage, [](const Storage& s) { return swiglu(s, s, 320); });
    add("mlp", storage, [](const Storage& s) { return mlp(s, 192, 512); });

    const Storage large = synthetic(storage.format);
    add(
        "2048x4096", large, [](const Storage& s) { return shaped(s, 2048, 4096); }, true);
    add(
        "5120x17408", large, [](const Storage& s) { return shaped(s, 5120, 17408); }, true);
    add(
        "34816x2048", large, [](const Storage& s) { return shaped(s, 34816, 2048); }, true);
    add(
        "mlp_5120x17408", large, [](const Storage& s) { return mlp(s, 5120, 17408); }, true);
  }
  return cases;
}

}  // namespace sluice::test
