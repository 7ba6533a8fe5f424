// Random arrivals, cancellations, preemptions, evictions, spills, drafts and constraints, in a cache too small for
// them.
#include "backends/reference/backend.h"
#include "rig.h"

namespace sluice {
namespace {

using test::caching;
using test::Dice;
using test::kFakeVocabulary;
using test::Rig;

class Traffic : public ::testing::TestWithParam<bool> {
 protected:
  static bool recurrent() { return GetParam(); }
};

INSTANTIATE_TEST_SUITE_P(Engine, Traffic, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "hybrid" : "attention"; });

// What is neither free nor in a tree has leaked.
void expect_no_leak(Rig& rig) {
  rig.scheduler.reset_prefix_cache();
  const EngineStats stats = rig.scheduler.stats();
  EXPECT_THAT((std::vector<int64_t>{stats.used_pages, stats.cached_pages, stats.snapshots, stats.spilled_bytes}),
              ::testing::Each(0));
}

// How often each thing that is under test has happened.
struct Coverage {
  int64_t preemptions = 0, cache_hits = 0, accepted = 0, rejected = 0, restores = 0, guesses = 0, masked_drafts = 0;

  void add(const Rig& rig, const Capacity& capacity) {
    const EngineStats stats = rig.scheduler.stats();
    preemptions += stats.preemptions;
    cache_hits += stats.cache_hits;
    accepted += stats.accepted_tokens;
    rejected += stats.draft_tokens - stats.accepted_tokens;
    for (const Step& step : rig.steps) {
      for (const Step::Copy& copy : step.page_copies) restores += copy.from >= capacity.pages ? 1 : 0;
      for (const Step::Sequence& sequence : step.sequences) guesses += sequence.guess.tokens.empty() ? 0 : 1;
      for (const Step::Readout& readout : step.readouts) {
        masked_drafts += readout.masked && step.sequences[readout.sequence].drafts > 0 ? 1 : 0;
      }
    }
  }

  void expect_at_least(int times) const {
    EXPECT_THAT((std::vector{preemptions, cache_hits / 100, accepted / 10, rejected / 10, restores, guesses / 10,
                             masked_drafts / 10}),
                ::testing::Each(::testing::Ge(times)));
  }
};

TEST_P(Traffic, EveryRequestGetsItsOwnReply) {
  Coverage coverage;
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Capacity capacity = test::small_capacity(dice);
    capacity.pages += dice.between(0, 6);
    capacity.spare_slots = dice.between(0, 3);
    capacity.slots += capacity.spare_slots;
    capacity.drafts = dice.one_in(5) ? 0 : dice.between(1, kMaxDrafts);
    capacity.host_pages = dice.one_in(4) ? 0 : dice.between(1, 30);
    capacity.host_slots = recurrent() && capacity.host_pages > 0 ? dice.between(1, 8) : 0;

    SchedulingOptions options = caching(recurrent());
    options.stall_limit = test::any_stall_limit(dice);
    options.speculation.shortest_match = dice.between(1, 3);
    if (dice.one_in(2)) options.speculation.drafts = capacity.drafts;
    options.most_drafted = dice.one_in(3) ? 0 : dice.between(1, kMaxDrafts);
    options.mask_helpers = dice.one_in(10) ? 2 : 0;
    Rig rig(capacity, options);
    rig.runs_ahead = !dice.one_in(4);
    rig.cost = [&](const Step& step) { return 1e-4 * (dice.between(80, 120) + static_cast<int>(step.tokens.size())); };
    rig.storm(dice, 25);
    rig.finish_and_check();
    coverage.add(rig, capacity);
    expect_no_leak(rig);
  }
  coverage.expect_at_least(30);
}

// Attention, then a gated delta net if `recurrent`, at the smallest sizes that still depend on every earlier token.
Program tiny_model(bool recurrent) {
  constexpr int kWidth = 8;
  Program program;
  const auto matrix = [](const char* name, int rows) {
    return synthetic_matrix(name, WeightFormat::f32, rows, kWidth, 0.5F);
  };
  const auto value = [&](int width) { return program.add_value(width, Role::activation); };
  const auto norm = [] { return op::RmsNorm{std::vector<float>(kWidth, 1), 1e-6F}; };
  const Value x = value(kWidth), heads = value(3 * kWidth), attended = value(kWidth);
  const Value qkv = value(3 * kWidth), z = value(kWidth), gates = value(2), mixed = value(kWidth);
  program.ops = {
      {"embed", op::Embed{matrix("table", kFakeVocabulary), x}},
      {"qkv", op::Linear{.input = {x}, .outputs = {{{matrix("heads", 3 * kWidth)}, heads}}}},
      {"attention",
       op::Attention{
           .qkv = heads, .shape = {1, 1, kWidth}, .frequencies = {1, 0.1F}, .score_scale = 1, .output = attended}},
      {"in",
       op::Linear{
           .input = {attended, norm()},
           .outputs = {{{matrix("qkv", 3 * kWidth)}, qkv}, {{matrix("z", kWidth)}, z}, {{matrix("ba", 2)}, gates}}}},
      {"delta",
       op::GatedDelta{.qkv = qkv,
                      .z = z,
                      .gates = gates,
                      .shape = {1, 1, kWidth, kWidth, 2},
                      .conv = std::vector<float>(size_t{6} * kWidth, 0.5F),
                      .decay_rate = {0.01F},
                      .dt_bias = {0},
                      .norm = norm(),
                      .output = mixed}},
      {"head", op::Head{{recurrent ? mixed : attended, norm()}, matrix("head", kFakeVocabulary)}}};
  if (!recurrent) program.ops.erase(program.ops.end() - 3, program.ops.end() - 1);
  return program;
}

TEST_P(Traffic, OnTheReferenceBackEndARequestEqualsTheRequestAloneWithoutCacheOrDrafts) {
  const Program program = tiny_model(recurrent());
  const auto rig_of = [&](const Capacity& capacity, const SchedulingOptions& options) {
    return Rig(capacity, options, reference::make_backend()->load(program, {}, capacity));
  };
  const Capacity capacity{.slots = 5,
                          .pages = 7,
                          .context = 190,
                          .rows = 37,
                          .readouts = 12,
                          .spare_slots = 1,
                          .drafts = 4,
                          .host_slots = recurrent() ? 8 : 0,
                          .host_pages = 20};
  SchedulingOptions options = caching(recurrent());
  options.speculation = {.drafts = capacity.drafts, .shortest_match = 1};
  Rig crowded = rig_of(capacity, options);
  Dice dice(7);
  crowded.storm(dice, 120);
  crowded.finish();
  Coverage coverage;
  coverage.add(crowded, capacity);
  coverage.expect_at_least(2);
  expect_no_leak(crowded);

  for (size_t id = 0; id < crowded.requests.size(); ++id) {
    Rig alone = rig_of({.slots = 1, .pages = 3, .context = 190, .rows = 190, .readouts = 190}, {});
    alone.add(crowded.requests[id]);
    alone.finish();
    test::expect_same(crowded.replies[id], alone.replies[0]);
  }
}

}  // namespace
}  // namespace sluice
