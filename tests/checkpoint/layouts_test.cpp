#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "checkpoint/weights.h"
#include "support/failure.h"
#include "support/safetensors_file.h"
#include "support/scratch_folder.h"

namespace sluice::test {
namespace {

constexpr char kE4m3One = 0x38;
constexpr char kE2m1Ones = 0x22;

constexpr std::string_view kUnquantised = "null";
constexpr std::string_view kModelOptNvfp4 = R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})";
constexpr std::string_view kFp8 = R"({"quant_method": "fp8", "activation_scheme": "static"})";
constexpr std::string_view kFp8Blocks = R"({"quant_method": "fp8", "weight_block_size": [128, 128]})";

std::string compressed_tensors(std::string_view weights) {
  return sluice::format(R"({{"quant_method": "compressed-tensors", "config_groups": {{"group_0":
      {{"targets": ["Linear"], "weights": {{{}}}}}}}}})",
                        weights);
}

std::string compressed_nvfp4() {
  return compressed_tensors(R"("type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16)");
}

RawTensor filled(const std::string& dtype, int rows, int cols, char byte) {
  return {dtype, {rows, cols}, std::string(static_cast<size_t>(rows) * cols, byte)};
}

RawTensor counting(const TensorShape& shape) {
  std::vector<float> values(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  std::iota(values.begin(), values.end(), 1);
  return f32_tensor(shape, values);
}

class Layout : public ::testing::Test {
 protected:
  // Every code and every group scale is 1.
  void add_nvfp4(const std::string& module, int rows, float global_scale, bool compressed = false) {
    tensors_[module + (compressed ? ".weight_packed" : ".weight")] = filled("U8", rows, 16, kE2m1Ones);
    tensors_[module + ".weight_scale"] = filled("F8_E4M3", rows, 2, kE4m3One);
    tensors_[module + (compressed ? ".weight_global_scale" : ".weight_scale_2")] = f32_tensor({}, {global_scale});
    tensors_[module + (compressed ? ".input_global_scale" : ".input_scale")] = f32_tensor({1}, {3});
  }

  Weights open(std::string_view quantization) {
    folder_.write("model.safetensors", safetensors_file(tensors_));
    const Config config(folder_.write("config.json", sluice::format(R"({{"quantization_config": {}}})", quantization)));
    checkpoint_ = stored_checkpoint(folder_.path(), config);
    return Weights(*checkpoint_);
  }

  ScratchFolder folder_;
  RawTensors tensors_;
  std::unique_ptr<Checkpoint> checkpoint_;
};

TEST_F(Layout, ReadsEachUnquantisedDtype) {
  tensors_ = {{"a.weight", {"BF16", {1, 2}, bytes_of<uint16_t>({0, 0xC020})}},
              {"b.weight", {"F16", {1, 2}, bytes_of<uint16_t>({0, 0xC100})}},
              {"c.weight", f32_tensor({1, 2}, {0, -2.5F})},
              {"d.weight", {"I16", {1, 2}, "abcd"}}};
  const Weights root = open(kUnquantised);
  for (const char* name : {"a", "b", "c"}) EXPECT_EQ((root / name).matrix({1, 2}).weight(0, 1), -2.5F) << name;
  EXPECT_THAT([&] { (root / "d").matrix({1, 2}); }, fails_with("d.weight has dtype I16"));
}

TEST_F(Layout, HalvesKeepTheirOwnGlobalScaleWhichMultipliesOrDivides) {
  for (const bool compressed : {false, true}) {
    tensors_.clear();
    add_nvfp4("gate_proj", 32, 0.5F, compressed);
    add_nvfp4("up_proj", 32, 2, compressed);
    add_nvfp4("down_proj", 32, 1, compressed);
    const Weights::Mlp mlp = open(compressed ? compressed_nvfp4() : kModelOptNvfp4).mlp({32, 32});
    EXPECT_EQ(mlp.gate.weight(3, 17), compressed ? 2 : 0.5F);
    EXPECT_EQ(mlp.up.weight(3, 17), compressed ? 0.5F : 2);
    EXPECT_NO_THROW(checkpoint_->finish());
  }
}

TEST_F(Layout, AFusedTensorGivesItsOneScalarToEveryShard) {
  add_nvfp4("qkv_proj", 4, 0.25F);
  tensors_["qkv_proj.weight"].bytes[32] = 0x27;       // the keys start with 6 and 1
  tensors_["qkv_proj.weight_scale"].bytes[6] = 0x40;  // the values' first group has the scale 2
  const auto shards = open(kModelOptNvfp4).shards("qkv_proj", {{"q_proj", 2}, {"k_proj", 1}, {"v_proj", 1}}, 32);
  EXPECT_NO_THROW(checkpoint_->finish());
  checkpoint_.reset();  // the matrices keep the file mapped
  EXPECT_EQ(shards[0].weight(1, 0), 0.25F);
  EXPECT_EQ(shards[1].weight(0, 0), 1.5F);
  EXPECT_EQ(shards[1].weight(0, 1), 0.25F);
  EXPECT_EQ(shards[2].weight(0, 15), 0.5F);
  EXPECT_EQ(shards[2].weight(0, 16), 0.25F);
  EXPECT_EQ(shards[2].name, "v_proj");
}

TEST_F(Layout, ASubnormalGroupScaleIsNotZero) {
  add_nvfp4("m", 1, 1);
  tensors_["m.weight"].bytes[0] = 0x07;
  tensors_["m.weight_scale"].bytes[0] = 0x01;
  EXPECT_EQ((open(kModelOptNvfp4) / "m").matrix({1, 32}).weight(0, 0), 0.01171875F);
}

TEST_F(Layout, Fp8HasAScaleForTheTensorOrForEachRow) {
  tensors_ = {{"one.weight", filled("F8_E4M3", 2, 8, kE4m3One)},
              {"one.weight_scale", f32_tensor({}, {0.125F})},
              {"gate_up_proj.weight", filled("F8_E4M3", 4, 8, kE4m3One)},
              {"gate_up_proj.weight_scale", counting({4, 1})}};
  const Weights root = open(kFp8);
  EXPECT_EQ((root / "one").matrix({2, 8}).weight(1, 7), 0.125F);
  const auto halves = root.shards("gate_up_proj", {{"gate_proj", 2}, {"up_proj", 2}}, 8);
  EXPECT_EQ(halves[0].weight(1, 7), 2);
  EXPECT_EQ(halves[1].weight(0, 7), 3);
}

TEST_F(Layout, Fp8BlockScalesAreRowMajorAndCoverRaggedEdges) {
  const std::string compressed =
      compressed_tensors(R"("type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128])");
  for (const bool inverse : {true, false}) {
    tensors_ = {{"m.weight", filled("F8_E4M3", 130, 260, kE4m3One)},
                {inverse ? "m.weight_scale_inv" : "m.weight_scale", counting({2, 3})}};
    const std::string_view scheme = inverse ? kFp8Blocks : compressed;
    const auto parts = open(scheme).shards("m", {{"top", 128}, {"bottom", 2}}, 260);
    EXPECT_EQ(parts[0].weight(127, 128), 2);
    EXPECT_EQ(parts[1].weight(0, 127), 4);
    EXPECT_EQ(parts[1].weight(1, 259), 6);
    const auto split_inside_a_block = [&] { open(scheme).shards("m", {{"top", 65}, {"bottom", 65}}, 260); };
    EXPECT_THAT(split_inside_a_block, fails_with("bottom starts inside a block"));
  }
}

TEST_F(Layout, StackedExpertsHoldTheirGateRowsFirst) {
  tensors_ = {{"experts.gate_up_proj", counting({2, 4, 3})}, {"experts.down_proj", counting({2, 3, 2})}};
  const auto experts = (open(kUnquantised) / "experts").experts(2, {.width = 3, .inner = 2});
  EXPECT_EQ(experts[1].gate.weight(0, 0), 13);
  EXPECT_EQ(experts[1].up.weight(1, 2), 24);
  EXPECT_EQ(experts[1].down.weight(1, 0), 9);
  EXPECT_EQ(experts[1].down.name, "experts.1.down_proj");
}

TEST_F(Layout, FindsCacheScalesInBothPlaces) {
  tensors_ = {{"a.k_scale", {"BF16", {1}, bytes_of<uint16_t>({0x3F00})}},
              {"a.v_scale", f32_tensor({1}, {2})},
              {"b.k_proj.k_scale", f32_tensor({}, {3})},
              {"b.v_proj.v_scale", f32_tensor({}, {4})},
              {"c.k_scale", f32_tensor({}, {0})}};
  const Weights root = open(kUnquantised);
  EXPECT_THAT((root / "a").cache_scales(), ::testing::FieldsAre(0.5F, 2));
  EXPECT_THAT((root / "b").cache_scales(), ::testing::FieldsAre(3, 4));
  EXPECT_THAT((root / "c").cache_scales(), ::testing::FieldsAre(1, 1));
}

TEST_F(Layout, RefusesDamagedOrMismatchedScales) {
  const auto reading = [&] { (open(compressed_nvfp4()) / "m").matrix({2, 32}); };
  for (const float scale : {0.F, NAN, INFINITY}) {
    add_nvfp4("m", 2, scale, true);
    EXPECT_THAT(reading, fails_with("m.weight_global_scale holds the value"));
  }
  tensors_["m.weight_global_scale"] = counting({2});
  EXPECT_THAT(reading, fails_with("m.weight_global_scale has shape [2]"));
  tensors_["m.weight_scale"] = filled("F8_E4M3", 2, 1, kE4m3One);
  EXPECT_THAT(reading, fails_with("m.weight_scale has shape [2, 1], but the config implies [2, 2]"));
  tensors_["m.weight_scale"] = filled("U8", 2, 1, 0);
  EXPECT_THAT(reading, fails_with("m is not NVFP4"));
}

TEST_F(Layout, TheConfigMustDeclareTheStoredFormat) {
  add_nvfp4("m", 2, 1);
  EXPECT_THAT([&] { (open(kFp8) / "m").matrix({2, 32}); }, fails_with("m is stored as nvfp4", "same release"));
  tensors_ = {{"m.weight", counting({1, 1})}};
  (open(kFp8) / "m").matrix({1, 1});
  EXPECT_THAT([&] { checkpoint_->finish(); }, fails_with("no weight is quantised"));
}

TEST_F(Layout, SkippingAModuleSparesItsNamesakes) {
  tensors_ = {{"mtp.fc.weight", counting({1})}, {"mtp_head.weight", counting({1})}};
  (open(kUnquantised) / "mtp").skip();
  EXPECT_THAT([&] { checkpoint_->finish(); }, fails_with("uses the tensor mtp_head.weight;"));
}

TEST_F(Layout, RefusesOtherSchemesByName) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"quant_method": "bitsandbytes"})", R"(quant_method is "bitsandbytes")"},
      {R"({"quant_method": "fp8", "fmt": "e5m2"})", "fmt"},
      {R"({"quant_method": "fp8", "weight_block_size": [64, 64]})", "weight_block_size is [64,64]"},
      {R"({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"})", "NVFP4_AWQ"},
      {R"({"quant_method": "compressed-tensors", "transform_config": {"u": {}}})", "transform_config"},
      {R"({"quant_method": "compressed-tensors", "ignore": ["re:("]})", "'re:(' is not a regular expression"},
      {compressed_tensors(R"("type": "int", "num_bits": 3)"), "group_0.weights.num_bits is 3"},
      {R"({"quant_method": "awq", "version": "GEMV"})", R"(version is "GEMV")"},
      {R"({"quant_method": "gptq", "group_size": 16})", "group_size is 16"},
      {R"({"quant_method": "gptq", "checkpoint_format": "marlin"})", "checkpoint_format"},
      {compressed_tensors(R"("type": "float", "num_bits": 4, "group_size": 32)"), "group_size is 32"},
      {compressed_tensors(R"("type": "float", "num_bits": 8, "strategy": "group")"), "strategy"}};
  for (const auto& refusal : cases) EXPECT_THAT([&] { open(refusal.first); }, fails_with(refusal.second));
}

}  // namespace
}  // namespace sluice::test
