// Random arrivals, cancellations, preemptions, evictions, spills, drafts, constraints and images, in a cache too
// small for them.
#include "backends/reference/backend.h"
#include "rig.h"

namespace sluice {
namespace {

using test::caching;
using test::Dice;
using test::Rig;

class Traffic : public ::testing::TestWithParam<test::FakeKind> {
 protected:
  static bool recurrent() { return GetParam().recurrent; }
  static bool windowed() { return GetParam().window > 0; }
};

INSTANTIATE_TEST_SUITE_P(Engine, Traffic,
                         ::testing::Values(test::FakeKind{}, test::FakeKind{.recurrent = true},
                                           test::FakeKind{.window = 70},
                                           test::FakeKind{.recurrent = true, .window = 70}),
                         [](const auto& info) {
                           return std::string(info.param.recurrent ? "hybrid" : "attention") +
                                  (info.param.window > 0 ? "_windowed" : "");
                         });

// Any window, in a context of several, with as few pages as will do or a few more.
void add_window(Capacity& capacity, SchedulingOptions& options, Dice& dice) {
  options.window = dice.one_in(4) ? kPageTokens * dice.between(1, 2) : dice.between(1, 150);
  capacity.context += 200;
  capacity.pages += 4 + dice.between(0, 12);
  capacity.window_pages = WindowPages::span(options.window) + dice.between(0, dice.one_in(2) ? 3 : 14);
  capacity.host_pages = capacity.host_slots = 0;
}

// What is neither free nor in a tree has leaked.
void expect_no_leak(Rig& rig) {
  rig.scheduler.reset_prefix_cache();
  const EngineStats stats = rig.scheduler.stats();
  EXPECT_THAT((std::vector<int64_t>{stats.used_pages, stats.cached_pages, stats.snapshots, stats.spilled_bytes,
                                    stats.claimed_window_pages, stats.held_window_pages}),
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
      restores += std::ssize(step.window_page_copies);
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
    if (windowed()) add_window(capacity, options, dice);
    if (windowed() && dice.one_in(10)) options.prefix_caching.reset();
    Rig rig(capacity, options);
    rig.with_images = dice.one_in(2);
    rig.runs_ahead = !dice.one_in(4);
    rig.cost = [&](const Step& step) { return 1e-4 * (dice.between(80, 120) + static_cast<int>(step.tokens.size())); };
    rig.storm(dice, windowed() ? 12 : 25);
    rig.finish_and_check();
    coverage.add(rig, capacity);
    expect_no_leak(rig);
  }
  coverage.expect_at_least(windowed() ? 10 : 30);
}

TEST_P(Traffic, EveryInputGetsItsOwnVectors) {
  int64_t preemptions = 0, cache_hits = 0;
  for (unsigned seed = 0; seed < 40 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Capacity capacity = test::small_capacity(dice);
    SchedulingOptions options = caching(recurrent());
    if (windowed()) {
      add_window(capacity, options, dice);
    } else if (dice.one_in(2)) {
      options = {.causal = false};
      capacity.rows = std::max(capacity.rows, capacity.context);
    }
    options.pooled_width = test::kFakeWidth;
    Rig rig(capacity, options);
    rig.runs_ahead = !dice.one_in(4);
    rig.with_images = dice.one_in(4);
    rig.storm(dice, 25);
    rig.finish_and_check();
    preemptions += rig.scheduler.stats().preemptions;
    cache_hits += rig.scheduler.stats().cache_hits;
    expect_no_leak(rig);
  }
  EXPECT_GT(preemptions, 0);
  EXPECT_GT(cache_hits, 0);
}

TEST_P(Traffic, OnTheReferenceBackEndARequestEqualsTheRequestAloneWithoutCacheOrDrafts) {
  const Program program = test::tiny_model(GetParam());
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
                          .host_slots = recurrent() && !windowed() ? 8 : 0,
                          .host_pages = windowed() ? 0 : 20,
                          .window_pages = windowed() ? 6 : 0};
  SchedulingOptions options = caching(recurrent());
  options.speculation = {.drafts = capacity.drafts, .shortest_match = 1};
  options.window = program.window();
  Rig crowded = rig_of(capacity, options);
  Dice dice(7);
  crowded.storm(dice, 120);
  crowded.finish();
  Coverage coverage;
  coverage.add(crowded, capacity);
  coverage.expect_at_least(2);
  expect_no_leak(crowded);

  for (size_t id = 0; id < crowded.requests.size(); ++id) {
    Rig alone = rig_of({.slots = 1, .pages = 3, .context = 190, .rows = 190, .readouts = 190, .window_pages = 3},
                       {.window = program.window()});
    alone.add(crowded.requests[id]);
    alone.finish();
    test::expect_same(crowded.replies[id], alone.replies[0]);
  }
}

}  // namespace
}  // namespace sluice
