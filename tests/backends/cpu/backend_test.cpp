#include "backends/cpu/backend.h"
#include "backends/cpu/experts.h"
#include "backends/cpu/host_experts.h"

#include <gmock/gmock.h>

#include <atomic>
#include <fstream>

#include "base/error.h"
#include "base/file.h"
#include "ops/harness/scenario.h"
#include "ops/harness/stories.h"
#include "runtime/traffic.h"
#include "support/scratch_folder.h"

namespace {

std::atomic<int> other_threads_allocations = 0;
thread_local bool is_test_thread = false;

}  // namespace

void* operator new(size_t bytes) {
  if (!is_test_thread) ++other_threads_allocations;
  return malloc(bytes);
}

// ASan's own would not call the one above.
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return operator new(bytes); }

void operator delete(void* memory) noexcept { free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { free(memory); }

namespace sluice::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kHidden = 128;
constexpr int64_t kMiB = 1 << 20;

Precision defaults() { return resolve_precision(Device::cpu, {}); }

// Every kind of op, after an embedding of `table`.
Program hybrid(Builder& b, const Matrix& table, int head_dim = 64) {
  Value x = b.embed(table);
  const op::Attention::Shape heads{2, 1, head_dim};
  const Value qkv = b.linear(b.normed(x), b.matrix(kFp8, qkv_width(heads), kHidden));
  x = b.add_linear(x, {b.add(b.attention(qkv, heads))}, b.matrix(kBf16, kHidden, 2 * head_dim));

  const op::GatedDelta::Shape shape = delta_shape(1, 1);
  const std::vector<Value> inputs = b.linears(b.normed(x), {{{b.matrix(kNvfp4, shape.channels(), kHidden)}},
                                                            {{b.matrix(kNvfp4, 128, kHidden)}},
                                                            {{b.matrix(kBf16, 2, kHidden)}}});
  x = b.add_mlp(b.add_linear(x, {b.add(b.gated_delta(inputs, shape))}, b.matrix(kBf16, kHidden, 128)), kBf16, 64);

  op::Moe moe{.input = b.normed(x), .router = b.matrix(kBf16, 8, kHidden), .top_k = 2, .residual = x};
  for (int i = 0; i < 8; ++i) moe.experts.push_back(b.expert(kNvfp4, kHidden, 64));
  b.head(b.normed(b.add(moe)), b.matrix(kBf16, table.rows, kHidden));
  for (ValueInfo& value : b.program.values) value.kept = false;
  return b.program;
}

Program hybrid(int head_dim = 64) {
  Builder b;
  return hybrid(b, b.matrix(kBf16, 256, kHidden), head_dim);
}

// Such as "RssAnon".
int64_t resident_bytes(const std::string& kind) {
  std::ifstream status("/proc/self/status");
  int64_t kilobytes = 0;
  for (std::string word; status >> word && word != kind + ":";) continue;
  status >> kilobytes;
  return kilobytes << 10;
}

TEST(CpuBackend, StepsAllocateNothingOnItsThreads) {
  is_test_thread = true;
  const Program program = hybrid();
  Script script(program);
  script.admit({.sampling = {.top_k = 5, .top_p = 0.9F}, .biases = {{1, 2}}});
  script.step({{0, 70}, {1, 3}});
  script.sample(3);
  script.decode(1);
  script.sample();
  Random random(1);
  const Drafting drafting{.steps = 4};
  tell(script, {dictated(random, 3, drafting.samples(), 0, program.vocab_size())}, drafting);
  const auto executor = cpu::make_backend({.threads = 2})->load(program, defaults(), script.capacity());
  play(*executor, program, script);  // slots grow to hold their page tables and biases
  other_threads_allocations = 0;
  play(*executor, program, script);
  EXPECT_EQ(other_threads_allocations, 0);
}

TEST(CpuBackend, ThePlanThatRanIsTheOnePlanned) {
  const Program program = hybrid();
  const auto backend = cpu::make_backend();
  for (const bool sampled : {false, true}) {
    Script script(program);
    script.step({{0}, {1, 9}});
    if (sampled) script.sample();
    const auto executor = backend->load(program, defaults(), script.capacity());
    play(*executor, program, script);

    const Plan planned = backend->plan(program, defaults(), shape_of(script.steps().front()));
    const auto same = [](const Launch& a, const Launch& b) { return a.kernel == b.kernel && a.bytes() == b.bytes(); };
    EXPECT_TRUE(std::ranges::equal(executor->last_plan().launches, planned.launches, same));
    EXPECT_EQ(executor->last_launch_seconds().size(), planned.launches.size());
    EXPECT_EQ(planned.launches.back().kernel, sampled ? "sample" : "moe_combine");
  }
}

TEST(CpuBackend, WeightsStayQuantisedAndATiedHeadIsStoredOnce) {
  for (const Storage& storage : kCommonStorages) {
    Builder b;
    const Matrix table = b.matrix(synthetic(storage.format), 4096, 1024);
    b.head({b.embed(table)}, table);
    const int64_t bytes = cpu::make_backend()->memory(b.program, defaults(), {.rows = 1}).weights;
    EXPECT_GE(bytes, table.bytes());
    EXPECT_LE(bytes, table.bytes() * 103 / 100) << storage.name;
  }
}

TEST(CpuBackend, CachesTakeMemoryOnlyAsTheyAreUsed) {
  const Program program = hybrid();
  const Capacity capacity{.slots = 10000, .pages = 100000, .context = 1000, .rows = 10000, .readouts = 10000};
  const auto backend = cpu::make_backend({.threads = 2});
  const MemoryNeeds needs = backend->memory(program, defaults(), capacity);
  EXPECT_EQ(needs.per_page, stored_bytes(program, defaults()).per_page);
  EXPECT_GE(needs.per_slot, stored_bytes(program, defaults()).per_slot);
  EXPECT_LE(needs.per_slot, stored_bytes(program, defaults()).per_slot * 11 / 10);  // with the log of updates

  const int64_t before = resident_bytes("RssAnon");
  const auto executor = backend->load(program, defaults(), capacity);
  Script script(program);
  script.step({{0, 100}});
  play(*executor, program, script);
  EXPECT_LT(resident_bytes("RssAnon") - before, 100 * kMiB);
}

TEST(CpuBackend, PackingDropsTheCheckpointsPages) {
  const ScratchFolder folder;
  const auto file = std::make_shared<const MappedFile>(folder.write("weights", std::string(32 * kMiB, '<')));
  Builder b;
  b.embed({{.rows = 16384, .cols = 1024, .codes = file->bytes().data()}, "table", file, true});

  const int64_t before = resident_bytes("RssFile") + resident_bytes("RssShmem");
  const auto executor = cpu::make_backend()->load(b.program, defaults(), {.rows = 1});
  EXPECT_LT(resident_bytes("RssFile") + resident_bytes("RssShmem") - before, 8 * kMiB);
}

TEST(CpuBackend, ASequenceOfNansHarmsNeitherItsNeighbourNorItsHeir) {
  Builder b;
  const Program program =
      hybrid(b, b.bf16_matrix(256, kHidden, [&](int token, int) { return token == 0 ? NAN : b.random.normal(); }));
  const auto last_tokens = [&](Token first) {
    Script script(std::vector<Token>{1, 2, 3});
    script.admit({.sampling = {.top_k = 5, .top_p = 0.9F}});
    script.step({{0, 60}, {1, 5}}).tokens[0] = first;
    script.sample(2);
    script.admit({.slot = 0});
    script.step({{1}, {0, 2}});
    script.sample(2);
    const auto executor = cpu::make_backend()->load(
        program, resolve_precision(Device::cpu, {{Role::kv_cache, DType::f32}}), script.capacity());
    const std::vector<ScoredToken> tokens = play(*executor, program, script).back().tokens;
    return std::pair(tokens[0].logprob, tokens[1].logprob);
  };
  const auto [neighbour, heir] = last_tokens(0);
  EXPECT_NEAR(neighbour, last_tokens(1).first, 1e-4);
  EXPECT_NEAR(heir, last_tokens(1).second, 1e-4);
}

TEST(HostExperts, MixAsTheReferenceDoes) {
  constexpr int kRows = 9;
  Builder b;
  const Value x = b.embed(kRows, kHidden);
  const Value scores = b.linear({x}, b.matrix(kBf16, 8, kHidden), Role::router_logits);
  for (const int top_k : {2, 3}) {
    op::Moe moe{.input = b.normed(x), .top_k = top_k, .scores = scores};
    for (int i = 0; i < 8; ++i) moe.experts.push_back(b.expert(kFp8, kHidden, 64));
    b.add(moe);
  }
  const auto expected = every_token_on_reference(b.program).values;
  const cpu::HostExperts::Layers layers{&std::get<op::Moe>(b.program.ops[2].kind),
                                        &std::get<op::Moe>(b.program.ops[3].kind)};
  cpu::HostExperts experts(layers, resolve_precision(Device::cpu, {{Role::batched_product, DType::f32}}), kRows);
  for (const int layer : {1, 0}) {
    std::vector<float> y(size_t{kRows} * kHidden);
    experts.mix(layer, kRows, expected[x.id].data(), expected[scores.id].data(), nullptr, y.data());
    const std::vector<float>& wanted = expected[layers[layer]->output.id];
    EXPECT_THAT(y, ::testing::Pointwise(::testing::FloatNear(1e-4F), wanted));
  }

  // Another row's scores foresee some of the first row's experts, or none, and change no bit.
  std::array<std::vector<float>, 2> wanted, got;
  const auto mix_both = [&](const float* forecast, std::array<std::vector<float>, 2>& y) {
    for (const int layer : {0, 1}) {
      y[layer].assign(kHidden, 0);
      experts.mix(layer, 1, expected[x.id].data(), expected[scores.id].data(), layer == 0 ? forecast : nullptr,
                  y[layer].data());
      experts.fetch_ahead();
    }
  };
  mix_both(nullptr, wanted);
  for (size_t row = 0; row < kRows; ++row) {
    mix_both(&expected[scores.id][8 * row], got);
    EXPECT_EQ(got, wanted);
  }
}

TEST(Experts, ThatWereExpectedKeepTheirTurns) {
  Builder b;
  op::Moe moe{.top_k = 4};
  for (int i = 0; i < 8; ++i) moe.experts.push_back(b.expert(kFp8, kHidden, 64));
  cpu::Weights weights;
  const cpu::Experts experts(moe, 1, std::bind_front(&cpu::Weights::add, &weights));
  const cpu::Reservation memory(experts.workspace_bytes());
  const cpu::Experts::Work work{1, memory.data()};
  using Products = std::vector<const cpu::PackedMatrix*>;
  const auto sorted = [&](const std::array<int, 4>& chosen, const Products& expected) {
    for (size_t i = 0; i < chosen.size(); ++i) cpu::Experts::choices(work)[i] = {chosen[i], 1};
    experts.sort(work, expected);
    Products products;
    experts.list_products(work, cpu::Experts::Part::expanding, products);
    return products;
  };
  EXPECT_EQ(sorted({2, 7, 6, 1}, sorted({1, 5, 2, 6}, {})), sorted({1, 7, 2, 6}, {}));
}

TEST(CpuBackend, RefusesWhatItHasNoKernelsFor) {
  EXPECT_THAT([] { cpu::make_backend()->plan(hybrid(20), defaults(), {.decode_rows = 1}); },
              ThrowsMessage<Error>(HasSubstr("has 40 columns")));
  EXPECT_THAT([] { cpu::make_backend({.threads = 100000}); }, ThrowsMessage<Error>(HasSubstr("--threads")));
}

}  // namespace
}  // namespace sluice::test
