// Tokens cannot show that the delta net's output moves twice the bytes, so these tests read plans. CTest runs them with
// and without VT_GDN_OUT_BF16=0.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "base/error.h"
#include "base/json.h"
#include "engine/engine.h"
#include "support/checkpoints.h"

namespace sluice::test {
namespace {

struct Width {
  std::string name;
  int bytes;
};

// Reads the variable itself: asking the policy would make the tests agree with whatever it does.
Width expected_width() {
  const char* setting = std::getenv("VT_GDN_OUT_BF16");
  if (setting != nullptr && std::string_view(setting) == "0") return {"f32", 4};
  return {"bf16", 2};
}

Precision policy() { return resolve_precision(Device::cuda, user_precision("")); }

struct Hybrid {
  std::string name;
  int delta_layers = 0;
  int value_heads = 0;

  int64_t elements(int rows) const { return int64_t{rows} * value_heads * 128; }
};

void PrintTo(const Hybrid& hybrid, std::ostream* out) { *out << hybrid.name; }

// Each layer's input projection writes z, and a later launch reads it. On a prefill the recurrence stores its output
// too, which packed decode never has to.
void expect_gdn_output(const Plan& plan, const Hybrid& hybrid) {
  const Width width = expected_width();
  int projections = 0;
  int recurrences = 0;
  int reads = 0;
  for (const Launch& launch : plan.launches) {
    for (const Traffic& traffic : launch.traffic) {
      if (traffic.role != Role::gdn_output) continue;
      SCOPED_TRACE(launch.label + ": " + launch.kernel);
      ASSERT_EQ(name_of(traffic.dtype), width.name);
      ASSERT_EQ(traffic.bytes, hybrid.elements(plan.shape.rows()) * width.bytes);
      reads += !traffic.written;
      projections += traffic.written && launch.kernel.starts_with("gemm");
      recurrences += traffic.written && launch.kernel.starts_with("gdn_prefill");
    }
  }
  EXPECT_EQ(projections, hybrid.delta_layers);
  EXPECT_EQ(recurrences, plan.shape.prefill_rows > 0 ? hybrid.delta_layers : 0);
  EXPECT_EQ(reads, projections + recurrences);
}

Json explain(const std::string& arguments) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("sluice");
  const std::string command = sluice::format("'{}' explain {} --device cuda --json", program.string(), arguments);
  FILE* pipe = popen(command.c_str(), "r");
  if (pipe == nullptr) fail("cannot run {}", command);
  std::string text;
  for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) text += static_cast<char>(c);
  EXPECT_EQ(pclose(pipe), 0) << command;
  return parse_json(text, command);
}

// Plans as an H100 does, and notes the precision that it is asked to run in.
class WatchedBackend final : public Backend {
 public:
  Hardware hardware() const override { return planner_->hardware(); }
  Plan plan(const Program& program, const Precision& precision, const StepShape& shape) const override {
    return planner_->plan(program, precision, shape);
  }
  MemoryNeeds memory(const Program& program, const Precision& precision, const Capacity& capacity) const override {
    return planner_->memory(program, precision, capacity);
  }
  std::unique_ptr<Executor> load(const Program& program, const Precision& precision,
                                 const Capacity& capacity) const override {
    loaded = precision;
    return runner_->load(program, precision, capacity);
  }

  mutable Precision loaded;

 private:
  std::unique_ptr<Backend> planner_ = cuda::make_planning_backend();
  std::unique_ptr<Backend> runner_ = reference::make_backend();
};

class GdnOutput : public ::testing::TestWithParam<Hybrid> {
 protected:
  static Model load() { return load_model(published_config(GetParam().name), LoadFormat::dummy); }
};

TEST_P(GdnOutput, InThePlan) {
  const Model model = load();
  const auto backend = cuda::make_planning_backend();
  for (const StepShape& shape :
       {StepShape{.decode_rows = 1, .readouts = 1}, StepShape{.decode_rows = 32, .readouts = 32},
        StepShape{.prefill_rows = 1024, .readouts = 1}}) {
    expect_gdn_output(backend->plan(model.program, policy(), shape), GetParam());
  }
}

TEST_P(GdnOutput, InWhatExplainPrints) {
  const Hybrid& hybrid = GetParam();
  const std::string arguments = published_config(hybrid.name).string() + " --prefill 1024";
  const Json plain = explain(arguments);
  EXPECT_EQ(plain.at("precision").at("gdn_output"), expected_width().name);

  // z and the recurrence's output are each written once and read once.
  const auto bytes = [](const Json& plan) { return plan.at("activation_bytes_per_step").get<int64_t>(); };
  const int64_t moved = 4 * hybrid.elements(1024) * hybrid.delta_layers;
  EXPECT_EQ(bytes(explain(arguments + " --precision gdn_output=f32")) - bytes(plain),
            moved * (4 - expected_width().bytes));
  EXPECT_EQ(bytes(plain) - bytes(explain(arguments + " --precision gdn_output=bf16")),
            moved * (expected_width().bytes - 2));
}

TEST_P(GdnOutput, InStepsThatRan) {
  if (!cuda::gpu_present()) GTEST_SKIP() << "this machine has no NVIDIA GPU";
  Model model = load();
  const Value z = std::get<op::GatedDelta>(model.program.ops[2].kind).z;
  model.program.values[z.id].kept = true;
  const auto backend = cuda::make_backend();
  const Capacity capacity{.slots = 1, .pages = 1, .context = kPageTokens, .rows = kPageTokens, .readouts = 1};
  const MemoryNeeds needs = backend->memory(model.program, policy(), capacity);
  if (needs.weights + needs.workspace + needs.per_slot + needs.per_page > backend->hardware().free_bytes) {
    GTEST_SKIP() << GetParam().name << " does not fit this GPU";
  }
  const auto executor = backend->load(model.program, policy(), capacity);
  constexpr int kPrompt = 40;
  const Step prefill{.admissions = {Step::Admission{}},
                     .pages = {Step::PageAssignment{}},
                     .sequences = {{.rows = kPrompt}},
                     .tokens = std::vector<Token>(kPrompt, 1),
                     .readouts = {{.row = kPrompt - 1}}};
  const Step decode{
      .sequences = {{.position = kPrompt, .rows = 1}}, .tokens = {kLastSampled}, .readouts = {Step::Readout{}}};
  for (const Step& step : {prefill, decode}) {
    executor->submit(step);
    ASSERT_EQ(executor->collect().size(), 1);
    EXPECT_EQ(executor->last_plan().shape.prefill_rows > 0, step.tokens.size() > 1);
    expect_gdn_output(executor->last_plan(), GetParam());
    // The kernels must agree with their plan: only a wide z holds values that bf16 cannot.
    const auto fits_bf16 = [](float value) { return from_bf16(to_bf16(value)) == value; };
    EXPECT_EQ(std::ranges::all_of(executor->read(z), fits_bf16), expected_width().bytes == 2);
  }
}

INSTANTIATE_TEST_SUITE_P(, GdnOutput,
                         ::testing::Values(Hybrid{"Qwen3.6-27B-NVFP4", 48, 48},
                                           Hybrid{"Qwen3.6-35B-A3B-NVFP4", 30, 32}),
                         [](const auto& info) { return info.index == 0 ? "dense" : "moe"; });

TEST(EngineGdnOutput, ReachesTheBackEnd) {
  const WatchedBackend backend;
  const Engine engine(load_model(bundled_checkpoint("qwen3_5-moe-nvfp4"), LoadFormat::safetensors), backend,
                      {.max_model_len = 64, .max_num_seqs = 1, .precision = user_precision("")});
  EXPECT_EQ(name_of(backend.loaded[Role::gdn_output]), expected_width().name);
}

}  // namespace
}  // namespace sluice::test
