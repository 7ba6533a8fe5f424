// The published configs on dummy weights, against figures that were worked out from the releases' own files.
#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <set>
#include <span>

#include "base/overloaded.h"
#include "checkpoint/config.h"
#include "models/model.h"
#include "runtime/traffic.h"
#include "support/checkpoints.h"

namespace sluice::test {
namespace {

Program dummy(std::string_view name) { return load_model(published_config(name), LoadFormat::dummy).program; }

int64_t vector_parameters(const Op& op) {
  const auto size = [](const std::optional<op::RmsNorm>& norm) { return norm ? norm->scale.size() : 0; };
  return static_cast<int64_t>(std::visit(
      Overloaded{[&](const op::Attention& attention) { return size(attention.q_norm) + size(attention.k_norm); },
                 [&](const op::GatedDelta& delta) {
                   return delta.conv.size() + delta.decay_rate.size() + delta.dt_bias.size() + size(delta.norm);
                 },
                 [&](const op::LatentAttention& attention) { return size(attention.norm); },
                 [&](const op::Norm& norm) { return norm.scale.size() + norm.bias.size(); },
                 [&](const op::Moe& moe) { return size(moe.input.norm) + moe.routing.bias.size(); },
                 [&](const auto& other) -> size_t {
                   if constexpr (requires { other.input.norm; }) return size(other.input.norm);
                   return 0;
                 }},
      op.kind));
}

// Of the ops whose labels start with `prefix`. A tied head counts once.
int64_t parameters(const Program& program, std::string_view prefix = "") {
  int64_t total = 0;
  for (const Op& op : program.ops) {
    if (!op.label.starts_with(prefix)) continue;
    total += vector_parameters(op);
    for (const Matrix* matrix : matrices_of(op)) {
      const bool tied = op.label == "lm_head" && matrix->name != "lm_head";
      if (!tied) total += int64_t{matrix->rows} * matrix->cols;
    }
  }
  return total;
}

// The published totals include the MTP layer and the vision tower, which a program leaves out.
int64_t skipped_parameters(const Program& program, const Config& config) {
  const int64_t hidden = text_config(config).size("hidden_size");
  const int64_t mtp = 2 * hidden * hidden + 3 * hidden + parameters(program, "layers.3.");
  if (!config.has("vision_config")) return mtp;
  const Config vision = config.child("vision_config");
  const int64_t width = vision.size("hidden_size");
  const int64_t inner = vision.size("intermediate_size");
  const auto biased = [](int64_t in, int64_t out) { return (in + 1) * out; };
  const int64_t block =
      4 * width + biased(width, 3 * width) + biased(width, width) + biased(width, inner) + biased(inner, width);
  const int64_t merger = 2 * width + biased(4 * width, 4 * width) + biased(4 * width, hidden);
  return mtp + biased(1536, width) + 2304 * width + vision.count("depth") * block + merger;
}

// Every layer, the chosen experts and the head, but not the embedding.
double gigabytes_per_token(const Program& program) {
  int64_t total = 0;
  for (const Op& op : std::span(program.ops).subspan(1)) {
    total += 2 * vector_parameters(op);
    for (const Matrix* matrix : matrices_of(op)) total += matrix->bytes();
    if (const auto* moe = std::get_if<op::Moe>(&op.kind)) {
      total -= (std::ssize(moe->experts) - moe->top_k) * 3 * moe->experts.front().gate.bytes();
    }
  }
  return static_cast<double>(total) / 1e9;
}

TEST(Published, ParameterCountsAreExact) {
  const std::map<std::string, int64_t> totals{
      {"Qwen3.5-0.8B", 873'438'784},           {"Qwen3.5-4B", 4'659'865'088},   {"Qwen3.5-9B", 9'653'104'368},
      {"Qwen3.6-27B", 27'781'427'952},         {"Qwen3.8-27B", 27'781'427'952}, {"Qwen3.6-35B-A3B", 35'951'822'704},
      {"Qwen3.8-2.4T-A95B", 2'446'182'725'504}};
  for (const auto& [name, total] : totals) {
    const Program program = dummy(name);
    const Config config(published_config(name) / "config.json");
    EXPECT_EQ(parameters(program) + skipped_parameters(program, config), total) << name;
  }
}

// Kimi's is counted from its release's tensors, and the others by transformers from these configs.
TEST(Published, SoAreThoseOfOtherFamilies) {
  EXPECT_EQ(parameters(dummy("Kimi-Linear-48B-A3B")), 49'122'681'728);
  EXPECT_EQ(parameters(dummy("Llama-3.1-8B")), 8'030'261'248);
  EXPECT_EQ(parameters(dummy("gemma-3-27b")), 27'009'346'304);
}

TEST(Published, BytesPerTokenFollowEachModulesFormat) {
  const std::map<std::string, double> gigabytes{{"Qwen3.6-27B", 51.25},
                                                {"Qwen3.6-27B-FP8", 26.93},
                                                {"Qwen3.6-27B-NVFP4", 17.61},
                                                {"Qwen3.6-27B-NVFP4-unsloth", 22.07},
                                                {"Qwen3.8-27B-NVFP4-unsloth", 19.10},
                                                {"Qwen3.6-35B-A3B", 5.89},
                                                {"Qwen3.6-35B-A3B-FP8", 3.48},
                                                {"Qwen3.6-35B-A3B-NVFP4", 2.25},
                                                {"Qwen3.5-0.8B", 1.50},
                                                {"Qwen3.5-4B", 8.41},
                                                {"Qwen3.5-9B", 15.87},
                                                {"Qwen3-0.6B", 1.19},
                                                {"Kimi-Linear-48B-A3B", 6.21},
                                                {"Qwen3-32B-NVFP4A16", 19.11}};
  for (const auto& [name, expected] : gigabytes) EXPECT_NEAR(gigabytes_per_token(dummy(name)), expected, 0.008) << name;
}

TEST(Published, OnlyTheRoutedExpertsOfTheLargestFp8ReleaseAreQuantised) {
  int wrong = 0;
  for (const Op& op : dummy("Qwen3.8-2.4T-A95B-FP8").ops) {
    for (const Matrix* matrix : matrices_of(op)) {
      const bool routed = matrix->name.find(".experts.") != std::string::npos;
      wrong += matrix->format != (routed ? WeightFormat::fp8_block : WeightFormat::bf16);
    }
  }
  EXPECT_EQ(wrong, 0);
}

TEST(Published, EveryProgramHasTheFormThatBackEndsRelyOn) {
  for (const auto& folder : test::published_configs()) {
    SCOPED_TRACE(folder);
    const Program program = load_model(folder, LoadFormat::dummy).program;
    ASSERT_TRUE(std::holds_alternative<op::Embed>(program.ops.front().kind));
    ASSERT_TRUE(std::holds_alternative<op::Head>(program.ops.back().kind));
    std::set<int> written;
    Value stream = outputs_of(program.ops.front()).front();
    for (const Op& op : program.ops) {
      for (const Value input : inputs_of(op)) ASSERT_TRUE(written.contains(input.id)) << op.label;
      for (const Value output : outputs_of(op)) ASSERT_TRUE(written.insert(output.id).second) << op.label;
      std::visit(
          [&](const auto& kind) {
            if constexpr (requires { kind.input.norm; }) {
              EXPECT_EQ(kind.input.norm.has_value(), kind.input.value == stream) << op.label;
            }
            if constexpr (requires { kind.residual; }) {
              if (!kind.residual) return;
              EXPECT_EQ(*kind.residual, stream) << op.label;
              stream = outputs_of(op).front();
              EXPECT_EQ(program.info(stream).role, Role::residual) << op.label;
            }
          },
          op.kind);
    }
    EXPECT_EQ(written.size(), program.values.size());
  }
}

TEST(Published, DummyWeightsHaveTrainedMagnitudes) {
  const Program program = dummy("Qwen3.6-35B-A3B-NVFP4");
  const auto rms = [](const Matrix& matrix) {
    double sum = 0;
    for (int i = 0; i < 8 * matrix.cols; ++i) sum += std::pow(matrix.weight(i % 8, i / 8), 2);
    return std::sqrt(sum / 8 / matrix.cols);
  };
  EXPECT_NEAR(rms(std::get<op::Embed>(program.ops[0].kind).table), 16, 1);
  const auto& moe = std::get<op::Moe>(program.ops[4].kind);
  for (const Matrix& matrix : {*matrices_of(program.ops[1]).front(), moe.router, moe.experts[7].down}) {
    EXPECT_NEAR(rms(matrix) * std::sqrt(matrix.cols), 1, 0.06) << matrix.name;
  }
  EXPECT_NE(moe.experts[0].up.seed, moe.experts[1].up.seed);

  using namespace ::testing;
  const auto& delta = std::get<op::GatedDelta>(program.ops[2].kind);
  EXPECT_THAT(moe.input.norm->scale, Each(FloatNear(1, 0.11F)));
  EXPECT_THAT(delta.norm.scale, Each(FloatNear(1, 0.11F)));
  EXPECT_THAT(delta.decay_rate, Each(AllOf(Ge(1), Le(16))));
}

}  // namespace
}  // namespace sluice::test
