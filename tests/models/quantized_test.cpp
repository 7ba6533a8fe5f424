#include <gtest/gtest.h>

#include <map>

#include "models/model.h"
#include "support/checkpoints.h"
#include "support/failure.h"

namespace sluice::test {
namespace {

using enum WeightFormat;

Model dummy(std::string_view name, std::string_view quantization, std::string_view overrides = {}) {
  return load_model(published_config(name), LoadFormat::dummy, overrides, {}, quantization);
}

// Those of the embedding, the head and the projections of the mixers and the MLPs' outputs.
std::map<std::string, Matrix> matrices_of(const Model& model) {
  std::map<std::string, Matrix> matrices;
  const auto add = [&](const Matrix& matrix) {
    const size_t start = matrix.name.find("layers.");
    matrices[start == std::string::npos ? matrix.name.substr(matrix.name.rfind('.') + 1)
                                        : matrix.name.substr(start + 7)] = matrix;
  };
  for (const Op& op : model.program.ops) {
    if (const auto* embed = std::get_if<op::Embed>(&op.kind)) add(embed->table);
    if (const auto* head = std::get_if<op::Head>(&op.kind)) add(head->weight);
    if (const auto* linear = std::get_if<op::Linear>(&op.kind)) {
      for (const op::Linear::Output& output : linear->outputs) std::ranges::for_each(output.shards, add);
    }
  }
  return matrices;
}

// llama-quantize gives more bits to layers 0 to 7, 10, 13, ... and 56 to 63 of 64.
TEST(Quantization, DummyQ4KMIsMixedAsLlamaCppMixesIt) {
  const auto matrices = matrices_of(dummy("Qwen3.6-27B", "Q4_K_M"));
  const std::map<std::string, WeightFormat> expected{{"embed_tokens", q4_k},       {"lm_head", q6_k},
                                                     {"7.mlp.down_proj", q6_k},    {"8.mlp.down_proj", q4_k},
                                                     {"10.mlp.down_proj", q6_k},   {"56.mlp.down_proj", q6_k},
                                                     {"3.self_attn.v_proj", q6_k}, {"3.self_attn.q_proj", q4_k}};
  for (const auto& [name, format] : expected) EXPECT_EQ(matrices.at(name).format, format) << name;
}

TEST(Quantization, Fp8SparesTheEndsAndTheGates) {
  const auto matrices = matrices_of(dummy("Qwen3.6-27B", "fp8"));
  for (const char* name : {"embed_tokens", "lm_head", "0.linear_attn.in_proj_a"})
    EXPECT_EQ(matrices.at(name).format, bf16) << name;
  EXPECT_EQ(matrices.at("0.mlp.down_proj").format, fp8);
  EXPECT_EQ(matrices.at("0.mlp.down_proj").input_rounding, InputRounding::fp8_token);
  EXPECT_THAT([] { dummy("Qwen3.6-27B", "q9"); }, fails_with("--quantization q9 is unknown", "q4_k_m"));
}

TEST(Quantization, DummiesFollowAnAwqOrGptqConfig) {
  const auto awq = matrices_of(dummy("Qwen3.6-27B", "awq_marlin", R"({"quantization_config":
      {"quant_method": "awq", "group_size": 64, "modules_to_not_convert": ["in_proj_a", "layers.0."]}})"));
  for (const char* name : {"lm_head", "1.linear_attn.in_proj_a", "0.mlp.down_proj"})
    EXPECT_EQ(awq.at(name).format, bf16) << name;
  EXPECT_EQ(awq.at("10.mlp.down_proj").format, uint4);
  EXPECT_EQ(awq.at("10.mlp.down_proj").group_cols, 64);

  const auto gptq = matrices_of(dummy("Qwen3.6-27B", "", R"({"quantization_config":
      {"quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": true, "dynamic": {"-:.*attn.*": {}}}})"));
  EXPECT_EQ(gptq.at("3.self_attn.o_proj").format, bf16);
  EXPECT_EQ(gptq.at("3.mlp.down_proj").format, int8);
  EXPECT_FALSE(std::ranges::is_sorted(*gptq.at("3.mlp.down_proj").input_order));
}

TEST(Quantization, Fp8MatricesSayHowTheirInputIsRounded) {
  const auto rounding = [](const Model& model) {
    return matrices_of(model).at("0.linear_attn.out_proj").input_rounding;
  };
  EXPECT_EQ(rounding(dummy("Qwen3.6-27B-FP8", "")), InputRounding::fp8_token_block);
  EXPECT_EQ(rounding(dummy("Qwen3.6-27B-NVFP4", "")), InputRounding::fp8_static);
  EXPECT_EQ(rounding(dummy("Qwen3.8-27B-NVFP4-unsloth", "")), InputRounding::fp8_token);
  const Model stored = load_model(bundled_checkpoint("qwen3_5-moe-nvfp4"), LoadFormat::safetensors);
  EXPECT_EQ(rounding(stored), InputRounding::fp8_static);
  EXPECT_LT(matrices_of(stored).at("0.linear_attn.out_proj").input_scale, 1);
}

}  // namespace
}  // namespace sluice::test
