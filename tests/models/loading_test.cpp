// What load_model makes of edited copies of real checkpoints.
#include <gtest/gtest.h>

#include "base/file.h"
#include "base/json.h"
#include "models/model.h"
#include "nn/rope.h"
#include "support/checkpoints.h"
#include "support/failure.h"
#include "support/safetensors_file.h"
#include "support/scratch_folder.h"

namespace sluice::test {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDense = "qwen3-nvfp4a16";
constexpr std::string_view kHybrid = "qwen3_5-moe-nvfp4";

// Links to the files of a bundled checkpoint, with a JSON merge patch (RFC 7386) applied to its config.
class Edited : public ScratchFolder {
 public:
  explicit Edited(std::string_view name, std::string_view patch = "{}") {
    for (const fs::path& file : fs::directory_iterator(bundled_checkpoint(name))) {
      fs::create_symlink(fs::absolute(file), path() / file.filename());
    }
    Json config = read_json(path() / "config.json");
    config.merge_patch(parse_json(patch, "the patch"));
    write("config.json", to_text(config));
  }

  Model load(LoadFormat format = LoadFormat::safetensors) const { return load_model(path(), format); }
  auto loading() const {
    return [this] { load(); };
  }
};

const Matrix& head_of(const Model& model) { return std::get<op::Head>(model.program.ops.back().kind).weight; }

TEST(Loading, GathersLimitsAndEndTokens) {
  const Model model = Edited(kHybrid).load();
  EXPECT_EQ(model.architecture, "Qwen3_5MoeForConditionalGeneration");
  EXPECT_EQ(model.max_positions, 32768);
  EXPECT_THAT(model.eos_tokens, ::testing::UnorderedElementsAre(2015, 2017));
}

TEST(Loading, ReadsAConfigSavedOnWindows) {
  const Edited copy(kDense);
  std::string text = "\xEF\xBB\xBF";
  for (const char c : read_text(bundled_checkpoint(kDense) / "config.json"))
    text += c == '\n' ? "\r\n" : std::string{c};
  copy.write("config.json", text);
  EXPECT_EQ(copy.load().program.vocab_size(), 2176);
}

TEST(Loading, ModelOptsSideFileIsEnough) {
  const Edited copy(kHybrid, R"({"quantization_config": null})");
  EXPECT_EQ(head_of(copy.load()).format, WeightFormat::nvfp4);
  EXPECT_EQ(head_of(copy.load(LoadFormat::dummy)).format, WeightFormat::nvfp4);
}

TEST(Loading, AFlatConfigMayKeepNestedNames) {
  const Edited copy(kHybrid, R"({"architectures": ["Qwen3_5MoeForCausalLM"]})");
  Json config = read_json(copy.path() / "config.json");
  config.update(Json(config["text_config"]));
  config.erase("text_config");
  config.erase("layer_types");
  copy.write("config.json", to_text(config));
  EXPECT_EQ(copy.load().program.ops.size(), Edited(kHybrid).load().program.ops.size());
}

// transformers does the same.
TEST(Loading, AStoredHeadIsTiedOnlyIfItEqualsTheEmbedding) {
  const Edited copy(kDense);
  const Matrix table = head_of(copy.load());
  EXPECT_EQ(table.name, "model.embed_tokens");
  RawTensor head{"BF16", {table.rows, table.cols}, {reinterpret_cast<const char*>(table.codes), size_t(table.bytes())}};
  copy.write("head.safetensors", safetensors_file({{"lm_head.weight", head}}));
  EXPECT_EQ(head_of(copy.load()).name, "model.embed_tokens");
  head.bytes.back() ^= 1;
  copy.write("head.safetensors", safetensors_file({{"lm_head.weight", head}}));
  EXPECT_EQ(head_of(copy.load()).name, "lm_head");
}

TEST(Loading, StoredCacheScalesReachTheirLayer) {
  const Edited copy(kDense);
  copy.write("scales.safetensors", safetensors_file({{"model.layers.0.self_attn.k_scale", f32_tensor({1}, {0.5F})},
                                                     {"model.layers.0.self_attn.v_scale", f32_tensor({1}, {4})}}));
  const Model model = copy.load();
  const auto& attention = std::get<op::Attention>(model.program.ops[2].kind);
  EXPECT_EQ(attention.key_cache_scale, 0.5F);
  EXPECT_EQ(attention.value_cache_scale, 4);
}

TEST(Loading, RefusesATensorThatNothingUses) {
  const Edited copy(kDense);
  copy.write("extra.safetensors", safetensors_file({{"model.layers.1.self_attn.q_proj.bias", f32_tensor({1}, {1})}}));
  EXPECT_THAT(copy.loading(), fails_with("no part of the model uses the tensor model.layers.1.self_attn.q_proj.bias"));
}

TEST(Loading, RefusesAFolderWithoutAUsableConfig) {
  const Edited copy(kDense);
  copy.write("config.json", R"({"architectures": )");
  EXPECT_THAT(copy.loading(), fails_with("config.json is not valid JSON"));
  copy.write("config.json", "[]");
  EXPECT_THAT(copy.loading(), fails_with("config.json must hold a JSON object"));
  fs::remove(copy.path() / "config.json");
  EXPECT_THAT(copy.loading(), fails_with("has no config.json"));
}

TEST(Loading, NamesWhatIsWrongWithAConfig) {
  const std::vector<std::pair<std::string, std::string>> dense{
      {R"("architectures": ["T5Model"])", R"(["T5Model"], but Sluice supports only DeepseekV2ForCausalLM)"},
      {R"("architectures": null)", "architectures is missing"},
      {R"("architectures": ["LlamaForCausalLM"])", "uses the tensor model.layers.0.self_attn.k_norm.weight or 5 more"},
      {R"("num_hidden_layers": 2)", "uses the tensor model.layers.2."},
      {R"("num_hidden_layers": 4)", "model.layers.3.input_layernorm.weight is missing"},
      {R"("num_hidden_layers": 1000000000)", "num_hidden_layers is 1000000000, but it must be a whole number from"},
      {R"("tie_word_embeddings": false)", "lm_head.weight is missing"},
      {R"("vocab_size": 2048)", "has shape [2176, 256], but the config implies [2048, 256]"},
      {R"("hidden_size": "256")", R"(hidden_size is "256")"},
      {R"("intermediate_size": null)", "intermediate_size is missing"},
      {R"("rms_norm_eps": -1)", "rms_norm_eps is -1"},
      {R"("num_key_value_heads": 3)", "must divide num_attention_heads"},
      {R"("quantization_config": null)", "stored as nvfp4, which the config does not declare"},
      {R"("attention_bias": true)", "q_proj.bias is missing"},
      {R"("is_causal": false)", "is_causal is false"},
      {R"("clip_qkv": 8)", "clip_qkv is 8"},
      {R"("use_sliding_window": true, "sliding_window": [8], "layer_types": null, "max_window_layers": 0)",
       "sliding_window is [8"},
      {R"("rope_scaling": {"type": "yarn", "factor": 4, "long_factor": [1]})",
       "there must be one for each rotating pair"},
      {R"("layer_types": ["sliding_attention"])", "layer_types"},
      {R"("hidden_act": "mish")", R"(hidden_act is "mish")"},
      {R"("rope_scaling": {"rope_type": "axial"})", R"(rope_scaling.rope_type is "axial")"},
      {R"("rope_scaling": {"type": "dynamic", "alpha": 4})", "rope_scaling.alpha is 4"},
      {R"("partial_rotary_factor": 2)", "partial_rotary_factor is 2"}};
  for (const auto& [patch, message] : dense) {
    const Edited copy(kDense, "{" + patch + "}");
    EXPECT_THAT(copy.loading(), fails_with(message)) << patch;
  }

  const std::vector<std::pair<std::string, std::string>> hybrid{
      {R"("num_hidden_layers": 3)", "layer_types lists another number"},
      {R"("layer_types": ["mamba", "mamba", "mamba", "mamba"])", "text_config.layer_types"},
      {R"("linear_num_key_heads": 3)", "must divide linear_num_value_heads"},
      {R"("output_gate_type": "sigmoid")", "output_gate_type"},
      {R"("num_experts_per_tok": 9)", "must not exceed num_experts"},
      {R"("moe_layer_freq": 2)", "moe_layer_freq is 2"},
      {R"("rope_parameters": {"rope_type": "axial"})", "text_config.rope_parameters.rope_type"}};
  for (const auto& [patch, message] : hybrid) {
    const Edited copy(kHybrid, R"({"text_config": {)" + patch + "}}");
    EXPECT_THAT(copy.loading(), fails_with(message)) << patch;
  }
}

TEST(Loading, RefusesAnAbsurdDummyBeforeMemoryRunsOut) {
  const Edited copy(kHybrid, R"({"text_config": {"linear_num_value_heads": 4096, "linear_conv_kernel_dim": 4096}})");
  EXPECT_THAT([&] { copy.load(LoadFormat::dummy); }, fails_with("far too large"));
}

std::vector<int> windows(std::string_view patch) {
  std::vector<int> all;
  for (const Op& op : Edited(kDense, patch).load().program.ops) {
    if (const auto* attention = std::get_if<op::Attention>(&op.kind)) all.push_back(attention->window);
  }
  return all;
}

TEST(Loading, WithoutLayerTypesTheFamilyDecidesWhichLayersSlide) {
  using ::testing::ElementsAre;
  EXPECT_THAT(windows(R"({"layer_types": null, "sliding_window": 8, "max_window_layers": 1})"), ElementsAre(0, 0, 0));
  EXPECT_THAT(
      windows(R"({"layer_types": null, "sliding_window": 8, "max_window_layers": 1, "use_sliding_window": true})"),
      ElementsAre(0, 8, 8));
}

TEST(Loading, AWindowHasItsOwnPagesIfTheContextIsLonger) {
  const Edited copy(
      kDense, R"({"layer_types": null, "sliding_window": 80, "max_window_layers": 1, "use_sliding_window": true})");
  const auto window = [&](int context) {
    return load_model(copy.path(), LoadFormat::dummy, {}, {}, {}, {.context = context}).program.window();
  };
  EXPECT_EQ(window(0), 80);
  EXPECT_EQ(window(81), 80);
  EXPECT_EQ(window(80), 0);
}

TEST(Loading, DefaultsFillOnlyAbsentKeysAndErrorsUseAFamilysSpelling) {
  const Config config = Config::parse(R"({"a": null, "own": "x", "limit": [0.0, Infinity], "s": "Infinity"})", "file")
                            .completed(R"({"a": 1, "b": 2})", {{"usual", "own"}});
  EXPECT_FALSE(config.has("a"));
  EXPECT_EQ(config.count("b"), 2);
  EXPECT_TRUE(config.equals("limit", "[0, Infinity]"));
  EXPECT_EQ(config.text("s"), "Infinity");
  EXPECT_THAT([&] { config.count("usual"); }, fails_with(R"(file: own is "x")"));
}

TEST(Rope, FrequenciesAreThoseOfTransformers) {
  const ScratchFolder folder;
  const Json cases = read_json("tests/data/expected/rope.json").at("cases");
  ASSERT_FALSE(cases.empty());
  for (const Json& expected : cases) {
    SCOPED_TRACE(to_text(expected["config"]));
    const Config config(folder.write("config.json", to_text(expected["config"])));
    const nn::Rope rope = nn::Rope::from(config, config.count("head_dim"), {});
    const std::vector<float>& frequencies = rope.frequencies;
    EXPECT_NEAR(rope.gain, expected["gain"].get<double>(), 1e-6);
    ASSERT_EQ(frequencies.size(), expected["frequencies"].size());
    for (size_t j = 0; j < frequencies.size(); ++j) {
      EXPECT_NEAR(frequencies[j] / expected["frequencies"][j].get<double>(), 1, 1e-6) << j;
    }
  }
}

}  // namespace
}  // namespace sluice::test
