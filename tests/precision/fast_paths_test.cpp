// What the GPU's plan must hold for every published config. None of it needs a GPU.
#include <gmock/gmock.h>

#include <map>
#include <set>

#include "backends/cuda/backend.h"
#include "checkpoint/config.h"
#include "models/model.h"
#include "runtime/traffic.h"
#include "support/checkpoints.h"

namespace sluice::test {
namespace {

using ::testing::EndsWith;

Plan decode_plan(const Program& program, int rows) {
  return cuda::make_planning_backend()->plan(program, resolve_precision(Device::cuda, {}),
                                             {.decode_rows = rows, .readouts = rows, .context = 1024});
}

TEST(FastPaths, EveryDeltaNetLayerDecodesPackedAfterOneProjection) {
  std::set<int> value_heads;
  for (const auto& folder : test::published_configs()) {
    SCOPED_TRACE(folder);
    const Config config = text_config(Config(folder / "config.json"));
    const auto layers = std::ranges::count(config.texts("layer_types"), "linear_attention");
    if (layers > 0) value_heads.insert(config.count("linear_num_value_heads"));
    const bool kda = config.has("linear_attn_config");
    const auto kda_layers = kda ? std::ssize(config.child("linear_attn_config").integers("kda_layers")) : 0;
    const Program program = load_model(folder, LoadFormat::dummy).program;
    for (const int rows : {1, 8, 64}) {
      const std::vector<Launch> launches = decode_plan(program, rows).launches;
      int packed = 0;
      for (size_t i = 1; i < launches.size(); ++i) {
        if (!launches[i].kernel.starts_with("gdn")) continue;
        ASSERT_EQ(launches[i].kernel, "gdn_decode_packed");
        ++packed;
        if (kda) continue;  // its gates pass through two projections
        const auto of_layer = [&](const char* name) { return EndsWith(launches[i].label + name); };
        ASSERT_THAT(launches[i - 1].weights,
                    ::testing::UnorderedElementsAre(of_layer(".in_proj_qkv"), of_layer(".in_proj_z"),
                                                    of_layer(".in_proj_b"), of_layer(".in_proj_a")));
      }
      EXPECT_EQ(packed, layers + kda_layers) << rows << " rows";
    }
  }
  EXPECT_THAT(value_heads, ::testing::ElementsAre(16, 32, 48, 128));
}

TEST(FastPaths, EachShardRunsInItsStoredFormat) {
  for (const auto& folder : test::published_configs()) {
    SCOPED_TRACE(folder);
    const Program program = load_model(folder, LoadFormat::dummy).program;
    std::map<std::string_view, WeightFormat> formats;
    for (const Op& op : program.ops) {
      for (const Matrix* matrix : matrices_of(op)) formats[matrix->name] = matrix->format;
    }
    int gemms = 0;
    for (const Launch& launch : decode_plan(program, 1).launches) {
      if (launch.kernel.find('[') == std::string::npos) continue;
      ++gemms;
      for (const std::string& name : launch.weights) {
        const std::string format(formats.at(name) == WeightFormat::mxfp4 ? "table4" : name_of(formats.at(name)));
        ASSERT_THAT(launch.kernel, ::testing::ContainsRegex("[[+]" + format + "[]+]")) << name;
      }
    }
    EXPECT_GT(gemms, 0);
  }
}

// The share of a step's GEMM arithmetic that runs on the FP8 tensor cores.
double fp8_share(const std::string& model, int rows, const PrecisionOverrides& overrides = {}) {
  const Program program = load_model(published_config(model), LoadFormat::dummy).program;
  const Plan plan = cuda::make_planning_backend()->plan(program, resolve_precision(Device::cuda, overrides),
                                                        {.prefill_rows = rows, .readouts = 1});
  double fp8 = 0, all = 0;
  for (const Launch& launch : plan.launches) {
    if (launch.kernel.starts_with("gemm")) all += launch.flops;
    if (launch.kernel.starts_with("gemm_fp8")) fp8 += launch.flops;
  }
  return fp8 / all;
}

TEST(FastPaths, PromptsMultiplyInFp8OnlyWhereTheCheckpointOrTheUserAsks) {
  EXPECT_GT(fp8_share("Qwen3.6-27B-FP8", 1024), 0.99);
  EXPECT_GT(fp8_share("Qwen3.6-35B-A3B-FP8", 1024), 0.98);
  EXPECT_EQ(fp8_share("Qwen3.6-27B-FP8", 128), 0);
  EXPECT_EQ(fp8_share("Qwen3.6-27B-FP8", 1024, {{Role::fp8_prefill, DType::bf16}}), 0);
  EXPECT_EQ(fp8_share("Qwen3-32B-NVFP4A16", 1024), 0);
  EXPECT_GT(fp8_share("Qwen3-32B-NVFP4A16", 1024, {{Role::nvfp4_prefill, DType::fp8}}), 0.99);
}

// The figures count every layer, the chosen experts and the head as the releases store them.
TEST(FastPaths, ADecodedTokenReadsQuantisedWeightsOnce) {
  const std::map<std::string, double> gigabytes{{"Qwen3.6-27B", 51.25},          {"Qwen3.6-27B-FP8", 26.93},
                                                {"Qwen3.6-27B-NVFP4", 17.61},    {"Qwen3.6-35B-A3B-FP8", 3.48},
                                                {"Qwen3.6-35B-A3B-NVFP4", 2.25}, {"Qwen3-32B-NVFP4A16", 19.11}};
  for (const auto& [name, expected] : gigabytes) {
    int64_t bytes = 0;
    const Program program = load_model(published_config(name), LoadFormat::dummy).program;
    for (const Launch& launch : decode_plan(program, 1).launches) bytes += launch.weight_bytes;
    EXPECT_NEAR(static_cast<double>(bytes) / 1e9, expected, 0.012) << name;
  }
}

}  // namespace
}  // namespace sluice::test
