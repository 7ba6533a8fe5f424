#include <gtest/gtest.h>

#include "ops/harness/scenario.h"
#include "support/backends.h"

// The op suite. A test is named SUITE/Ops.MatchTheReference/CASE_on_BACKEND, so --gtest_filter='Moe/*_on_cuda' picks
// one kind of op on one back end.
namespace sluice::test {

void PrintTo(const Case& c, std::ostream* out) { *out << c.name; }

namespace {

constexpr BackendKind kCudaPortable{"cuda_portable", Device::cuda,
                                    [] { return cuda::make_backend({.portable_kernels = true}); }};

constexpr BackendKind kCpuPortable{
    "cpu_portable", Device::cpu,
    [] { return cpu::make_backend({.threads = 1, .instruction_set = cpu::InstructionSet::portable}); }};
constexpr BackendKind kCpuAvx2{"cpu_avx2", Device::cpu, [] {
                                 return cpu::make_backend({.threads = 3, .instruction_set = cpu::InstructionSet::avx2});
                               }};

// Has the default precision. The other CPU kinds multiply in f32, which holds them to far tighter limits.
constexpr BackendKind kCpuNarrow{"cpu_narrow", Device::cpu, kCpu.make};

using Param = std::tuple<Case, BackendKind>;

std::vector<Param> on_every_backend(const Cases& cases, std::vector<BackendKind> kinds = {}) {
  kinds.insert(kinds.end(), {kCpu, kCpuPortable, kCuda, kCudaPortable});
  if (cpu::instruction_sets().back() > cpu::InstructionSet::avx2) kinds.push_back(kCpuAvx2);  // otherwise kCpu runs it
  std::vector<Param> params;
  for (const Case& c : cases) {
    for (const BackendKind& kind : kinds) {
      if (kind.device == Device::cuda ? !c.cpu_only : !c.gpu_only) params.emplace_back(c, kind);
    }
  }
  return params;
}

// No GEMM has more kernels to choose from than there are seeds here.
std::vector<Param> on_every_tiling(const Cases& cases) {
  static constexpr std::array kNames{"cuda_0", "cuda_1", "cuda_2", "cuda_3", "cuda_4",
                                     "cuda_5", "cuda_6", "cuda_7", "cuda_8", "cuda_9"};
  const auto kinds = []<int... kSeeds>(std::integer_sequence<int, kSeeds...>) {
    return std::array{
        BackendKind{kNames[kSeeds], Device::cuda, [] { return cuda::make_backend({.tiling_seed = kSeeds}); }}...};
  }
  (std::make_integer_sequence<int, kNames.size()>());
  std::vector<Param> params;
  for (const Case& c : cases) {
    for (const BackendKind& kind : kinds) params.emplace_back(c, kind);
  }
  return params;
}

std::string param_name(const ::testing::TestParamInfo<Param>& info) {
  return std::get<Case>(info.param).name + "_on_" + std::string(std::get<BackendKind>(info.param).name);
}

class Ops : public OnBackend<Param> {
 protected:
  struct Solved {
    std::string name;
    Scenario scenario;
    Trace expected;
  };

  static void TearDownTestSuite() { last_.reset(); }

  // The back ends of one case run in turn, and share the reference's work.
  static const Solved& solve(const Case& c) {
    if (!last_ || last_->name != c.name) {
      last_ = Solved{c.name, c.make()};
      last_->expected = play_on_reference(last_->scenario.program, last_->scenario.script);
    }
    return *last_;
  }

 private:
  static inline std::optional<Solved> last_;
};

TEST_P(Ops, MatchTheReference) {
  const Solved& solved = solve(std::get<Case>(GetParam()));
  PrecisionOverrides dtypes =
      kind().device == Device::cuda ? solved.scenario.gpu_precision : solved.scenario.cpu_precision;
  if (kind().device == Device::cpu && kind().name != kCpuNarrow.name) {
    dtypes[Role::quantised_product] = dtypes[Role::batched_product] = DType::f32;
  }
  const std::string report = differences(backend(), precision(dtypes), solved.scenario, solved.expected);
  if (!report.empty()) ADD_FAILURE() << report;
}

INSTANTIATE_TEST_SUITE_P(Linear, Ops, ::testing::ValuesIn(on_every_backend(linear_cases(), {kCpuNarrow})), param_name);
INSTANTIATE_TEST_SUITE_P(Tilings, Ops, ::testing::ValuesIn(on_every_tiling(tiling_cases())), param_name);
INSTANTIATE_TEST_SUITE_P(Attention, Ops, ::testing::ValuesIn(on_every_backend(attention_cases(), {kCpuNarrow})),
                         param_name);
INSTANTIATE_TEST_SUITE_P(Delta, Ops, ::testing::ValuesIn(on_every_backend(delta_cases())), param_name);
INSTANTIATE_TEST_SUITE_P(Moe, Ops, ::testing::ValuesIn(on_every_backend(moe_cases(), {kCpuNarrow})), param_name);
INSTANTIATE_TEST_SUITE_P(Head, Ops, ::testing::ValuesIn(on_every_backend(head_cases())), param_name);
INSTANTIATE_TEST_SUITE_P(Stack, Ops, ::testing::ValuesIn(on_every_backend(stack_cases(), {kCpuNarrow})), param_name);
INSTANTIATE_TEST_SUITE_P(Drafts, Ops, ::testing::ValuesIn(on_every_backend(draft_cases())), param_name);
INSTANTIATE_TEST_SUITE_P(Rows, Ops, ::testing::ValuesIn(on_every_backend(row_cases(), {kCpuNarrow})), param_name);
INSTANTIATE_TEST_SUITE_P(Variants, Ops, ::testing::ValuesIn(on_every_backend(variant_cases(), {kCpuNarrow})),
                         param_name);
INSTANTIATE_TEST_SUITE_P(Latent, Ops, ::testing::ValuesIn(on_every_backend(latent_cases(), {kCpuNarrow})), param_name);
INSTANTIATE_TEST_SUITE_P(Kda, Ops, ::testing::ValuesIn(on_every_backend(kda_cases())), param_name);
INSTANTIATE_TEST_SUITE_P(Mamba, Ops, ::testing::ValuesIn(on_every_backend(mamba_cases())), param_name);
INSTANTIATE_TEST_SUITE_P(Routing, Ops, ::testing::ValuesIn(on_every_backend(routing_cases(), {kCpuNarrow})),
                         param_name);
INSTANTIATE_TEST_SUITE_P(Signals, Ops, ::testing::ValuesIn(on_every_backend(signal_cases(), {kCpuNarrow})), param_name);
INSTANTIATE_TEST_SUITE_P(Formats, Ops, ::testing::ValuesIn(on_every_backend(format_cases())), param_name);

}  // namespace
}  // namespace sluice::test
