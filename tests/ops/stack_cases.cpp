#include "base/format.h"
#include "ops/harness/layers.h"
#include "ops/harness/scenario.h"

namespace sluice::test {
namespace {

constexpr int kHidden = 128;
constexpr int kVocab = 211;

// Two layers of each kind, whose caches must stay apart and whose values share an arena.
Scenario stack(const Storage& storage, bool keep_values) {
  Builder b;
  Value x = b.embed(b.matrix(kBf16, kVocab, kHidden, 30));
  for (int i = 0; i < 2; ++i) {
    x = b.add_mlp(add_delta(b, x, storage, delta_shape(1, 2)), storage, 192);
    x = add_moe(b, add_attention(b, x, storage, {4, 2, 64, true}), storage);
  }
  b.head(b.normed(x), b.matrix(kBf16, kVocab, kHidden));
  for (ValueInfo& value : b.program.values) value.kept = keep_values && value.role == Role::residual;

  Scenario scenario{b.program, Script(b.program), {.roundings = 32, .coarsest = Role::kv_cache}};
  const auto step = [&](const std::vector<Script::Chunk>& chunks) {
    Step& added = scenario.script.step(chunks);
    for (int i = 0; i < std::ssize(added.sequences); ++i) {
      added.readouts.push_back({.sequence = i, .row = added.sequences[i].rows - 1, .token = i, .top_logprobs = 3});
    }
  };
  step({{0, 70}, {2, 5}});
  step({{0}, {2}, {1, 66}});
  for (int i = 0; i < 20; ++i) step({{1}, {0}, {2}});
  // A new sequence takes over the slot and pages of one that the step before still uses.
  scenario.script.admit({.slot = 0});
  step({{1}, {0, 9}});
  step({{0}});
  step({{0}});
  // A snapshot covers every layer, and the step that is still in flight when it is queued.
  scenario.script.snapshot(1, 3);
  step({{0}, {1}});
  scenario.script.snapshot(3, 2);
  scenario.script.snapshot(1, 0);
  step({{0}, {1}, {2, 7}, {3}});
  return scenario;
}

// A GPU's gated norm then rounds its own rows for the projection, and those that decode. Whether it writes them
// unrounded too depends on whether they are kept.
Scenario delta_into_fp8(int heads, bool keep_values) {
  Builder b;
  add_delta(b, b.embed(kVocab, kHidden), kFp8Rows, delta_shape(1, heads));
  std::get<op::Linear>(b.program.ops.back().kind).outputs[0].shards[0].input_rounding = InputRounding::fp8_token;
  for (ValueInfo& value : b.program.values) value.kept = keep_values || value.role == Role::residual;
  Scenario scenario{b.program, Script(b.program), {.roundings = 3, .coarsest = Role::fp8_prefill}};
  scenario.script.step({{0, 70}, {1, 2}, {2, 66}});
  scenario.script.step({{0}, {1}, {2}, {3, 131}});
  scenario.script.decode(1);
  return scenario;
}

}  // namespace

Cases stack_cases() {
  Cases cases;
  for (const Storage& storage : kCommonStorages) {
    cases.push_back({format("{}_step_by_step", storage.name), [=] { return stack(storage, true); }});
    cases.push_back({format("{}_in_flight", storage.name), [=] { return stack(storage, false); }});
  }
  cases.push_back({"delta_into_fp8", [] { return delta_into_fp8(3, false); }, /*gpu_only=*/true});
  cases.push_back({"kept_delta_into_fp8", [] { return delta_into_fp8(10, true); }, /*gpu_only=*/true});
  return cases;
}

}  // namespace sluice::test
