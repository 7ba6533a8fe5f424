#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include "backends/reference/backend.h"
#include "fake_backend.h"
#include "replies.h"

namespace sluice {
namespace {

using test::Dice;
using test::kFakeVocabulary;
using ::testing::ElementsAre;

// Drives a scheduler as the engine does, a step at a time, with two in flight.
class Rig {
 public:
  explicit Rig(const Capacity& capacity, std::optional<StallLimit> limit = {}, std::unique_ptr<Executor> executor = {})
      : scheduler(capacity, limit),
        capacity_(capacity),
        executor_(executor ? std::move(executor) : std::make_unique<test::FakeExecutor>(capacity)) {}

  RequestId add(const Request& request) {
    requests.push_back(normalise(request, kFakeVocabulary, capacity_.context));
    replies.emplace_back();
    scheduler.add(requests.size() - 1, requests.back());
    return requests.size() - 1;
  }

  RequestId add(int prompt_tokens, int max_tokens, int priority = 0) {
    return add(
        {.prompt = dice_.tokens(prompt_tokens, kFakeVocabulary), .max_tokens = max_tokens, .priority = priority});
  }

  // Returns the rows of each sequence of the step, if one was made.
  std::vector<int> advance() {
    std::vector<int> rows;
    const Step* step = scheduler.next_step();
    if (step != nullptr) {
      executor_->submit(steps.emplace_back(*step));
      for (const Step::Sequence& sequence : step->sequences) rows.push_back(sequence.rows);
    }
    if (scheduler.steps_in_flight() > (step == nullptr ? 0 : 1)) scheduler.complete(executor_->collect());
    for (const Delivery& delivery : scheduler.take_deliveries()) test::extend(replies[delivery.id], delivery.update);
    return rows;
  }

  void finish() {
    for (int i = 0; i < 1'000'000 && !scheduler.idle(); ++i) advance();
    advance();
    EXPECT_TRUE(scheduler.idle());
    const EngineStats stats = scheduler.stats();
    EXPECT_THAT((std::vector{stats.running, stats.waiting, stats.used_pages}), ElementsAre(0, 0, 0));
  }

  void finish_and_check() {
    finish();
    for (size_t id = 0; id < requests.size(); ++id) test::expect_same(replies[id], test::fake_reply(requests[id]));
  }

  // Arrivals and cancellations at random steps.
  void storm(Dice& dice, int count) {
    while (std::ssize(requests) < count) {
      add(dice.request(kFakeVocabulary, capacity_.context));
      for (int i = dice.one_in(2) ? 0 : dice.between(1, 30); i > 0; --i) advance();
      if (dice.one_in(5)) scheduler.cancel(dice.between(0, static_cast<int>(requests.size()) - 1));
    }
  }

  Scheduler scheduler;
  std::vector<Request> requests;
  std::vector<Update> replies;
  std::vector<Step> steps;

 private:
  Capacity capacity_;
  std::unique_ptr<Executor> executor_;
  Dice dice_{1};
};

constexpr Capacity kRoomy{.slots = 4, .pages = 400, .context = 6400, .rows = 100, .readouts = 10};

TEST(Scheduler, MakesOneStepForEachTokenAndNoMore) {
  Rig rig(kRoomy);
  rig.add(10, 3);
  rig.finish_and_check();
  ASSERT_EQ(rig.steps.size(), 3);
  EXPECT_THAT(rig.steps[1].tokens, ElementsAre(kLastSampled));
  EXPECT_EQ(rig.scheduler.stats().prompt_tokens, 10);
  EXPECT_EQ(rig.scheduler.stats().generated_tokens, 3);
}

TEST(Scheduler, DecodeRowsRideWithEachChunk) {
  Rig rig(kRoomy);
  rig.add(5, 50);
  EXPECT_THAT(rig.advance(), ElementsAre(5));
  rig.add(250, 2);
  EXPECT_THAT(rig.advance(), ElementsAre(1, 99));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 99));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 52));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 1));
  rig.finish_and_check();
}

TEST(Scheduler, ShortPromptsPassALongOneWithoutStarvingIt) {
  Rig rig(kRoomy);
  rig.add(5000, 1);
  EXPECT_THAT(rig.advance(), ElementsAre(100));
  rig.add(20, 1);
  EXPECT_THAT(rig.advance(), ElementsAre(80, 20));
  for (int i = 0; i < 3; ++i) rig.add(40, 1);
  EXPECT_THAT(rig.advance(), ElementsAre(50, 40, 10));
  rig.finish_and_check();
}

TEST(Scheduler, ChunksShrinkWithTheirCostOnlyWhileAStreamWaits) {
  Rig rig({.slots = 2, .pages = 200, .context = 6400, .rows = 2000, .readouts = 2},
          StallLimit{.rows = 900, .attention_span = 1000});
  rig.add(6000, 1);
  EXPECT_THAT(rig.advance(), ElementsAre(2000));
  rig.add(5, 100);
  EXPECT_THAT(rig.advance(), ElementsAre(1995, 5));
  // At position 3995 a row costs five times as much as at 0.
  EXPECT_THAT(rig.advance(), ElementsAre(1, ::testing::AllOf(::testing::Ge(170), ::testing::Le(180))));
  rig.finish_and_check();
}

TEST(Scheduler, ScoresAPromptInSlicesBesideAStream) {
  Rig rig(kRoomy);
  rig.add(5, 50);
  rig.advance();
  const RequestId scored =
      rig.add({.prompt = Dice(2).tokens(21, kFakeVocabulary), .max_tokens = 0, .prompt_top_logprobs = 1});
  EXPECT_THAT(rig.advance(), ElementsAre(1, 9));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 9));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 2));
  rig.finish_and_check();
  EXPECT_EQ(rig.replies[scored].prompt_scores.size(), 20);
}

TEST(Scheduler, AnEndingSequenceHandsItsSlotToTheNextStep) {
  Rig rig({.slots = 1, .pages = 1, .context = 64, .rows = 64, .readouts = 1});
  rig.add(10, 2);
  rig.add(7, 1);
  EXPECT_THAT(rig.advance(), ElementsAre(10));
  EXPECT_THAT(rig.advance(), ElementsAre(1));
  EXPECT_THAT(rig.advance(), ElementsAre(7));
  rig.finish_and_check();
}

TEST(Scheduler, ReusesTheLowestSlotsAndPages) {
  Rig rig(kRoomy);
  for (int i = 0; i < 3; ++i) rig.add(70, 3);
  rig.finish();
  rig.add(70, 1);
  rig.finish_and_check();
  const Step& last = rig.steps.back();
  EXPECT_THAT((std::vector{last.sequences.at(0).slot, last.pages.at(0).page, last.pages.at(1).page}),
              ElementsAre(0, 0, 1));
}

TEST(Scheduler, ABetterPriorityPreemptsAndAnEqualOneWaits) {
  Rig rig({.slots = 1, .pages = 4, .context = 256, .rows = 64, .readouts = 1});
  const RequestId first = rig.add(10, 40);
  rig.add(11, 1);
  for (int i = 0; i < 5; ++i) rig.advance();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 0);
  const RequestId urgent = rig.add(12, 1, -1);
  EXPECT_THAT(rig.advance(), ElementsAre(12));
  EXPECT_THAT(rig.advance(), ElementsAre(15));  // the first again, with the five tokens it had
  EXPECT_TRUE(rig.replies[urgent].finish);
  EXPECT_FALSE(rig.replies[first].finish);
  EXPECT_EQ(rig.scheduler.stats().preemptions, 1);
  rig.finish_and_check();
}

TEST(Scheduler, APreemptedSequenceResumesOnlyOnceItsLastTokenIsKnown) {
  Rig rig({.slots = 3, .pages = 10, .context = 640, .rows = 640, .readouts = 3});
  rig.add(300, 10, 1);
  rig.add(5, 10, 2);
  rig.advance();
  rig.add(350, 3);  // takes the place of both, and leaves room for the small one
  EXPECT_THAT(rig.advance(), ElementsAre(350));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 6));
  rig.finish_and_check();
}

TEST(Scheduler, APromptThatWaitsForPagesIsOvertakenOnlyWhileItsEldersRun) {
  Rig rig({.slots = 4, .pages = 10, .context = 640, .rows = 640, .readouts = 4});
  const RequestId elder = rig.add(300, 10);
  const RequestId large = rig.add(600, 1);
  const RequestId small = rig.add(5, 30);
  EXPECT_THAT(rig.advance(), ElementsAre(300, 5));
  while (!rig.replies[elder].finish) rig.advance();
  const RequestId late = rig.add(5, 1);
  while (!rig.replies[small].finish) rig.advance();
  EXPECT_TRUE(rig.replies[late].tokens.empty());
  while (!rig.replies[late].finish) rig.advance();
  EXPECT_TRUE(rig.replies[large].finish);
  rig.finish_and_check();
}

TEST(Scheduler, CancellingFreesEverythingAtOnceAtEveryStage) {
  Rig rig({.slots = 2, .pages = 100, .context = 6400, .rows = 100, .readouts = 2});
  const std::vector ids{rig.add(5, 4000), rig.add(2000, 4000), rig.add(5, 4000)};  // decoding, in prefill, queued
  for (int i = 0; i < 5; ++i) rig.advance();
  EXPECT_EQ(rig.scheduler.stats().running, 2);
  EXPECT_EQ(rig.scheduler.stats().waiting, 1);
  for (const RequestId id : ids) rig.scheduler.cancel(id);
  EXPECT_EQ(rig.scheduler.stats().used_pages, 0);
  rig.finish_and_check();
  EXPECT_EQ(rig.steps.size(), 5);
  for (const Update& reply : rig.replies) EXPECT_EQ(reply.finish, FinishReason::cancelled);
}

TEST(Scheduler, RandomTrafficInASmallCacheGivesEveryRequestItsOwnReply) {
  int64_t preemptions = 0;
  for (unsigned seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Capacity capacity{.slots = dice.between(1, 6), .context = dice.between(2, 260)};
    capacity.pages = ceil_div(capacity.context, kPageTokens) + dice.between(0, 5);
    capacity.rows = capacity.slots + dice.between(0, dice.one_in(2) ? 3 : 300);
    capacity.readouts = dice.between(capacity.slots, capacity.rows);
    Rig rig(capacity,
            dice.one_in(2) ? std::optional(StallLimit{dice.between(1, 200), dice.between(1, 200)}) : std::nullopt);
    rig.storm(dice, 20);
    rig.finish_and_check();
    preemptions += rig.scheduler.stats().preemptions;

    // No slot has leaked if all can be filled again, as far as the pages go.
    for (int i = 0; i < capacity.slots; ++i) rig.add(1, 1);
    EXPECT_EQ(std::ssize(rig.advance()), std::min(capacity.slots, (capacity.pages + 1) / 2));
  }
  EXPECT_GT(preemptions, 100);
}

// Attention, then a gated delta net, at the smallest sizes that still depend on every earlier token.
Program tiny_hybrid() {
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
      {"head", op::Head{{mixed, norm()}, matrix("head", kFakeVocabulary)}}};
  return program;
}

TEST(Scheduler, OnTheReferenceBackEndARequestInTrafficEqualsTheRequestAlone) {
  const Program program = tiny_hybrid();
  const auto rig_of = [&](const Capacity& capacity) {
    return Rig(capacity, {}, reference::make_backend()->load(program, {}, capacity));
  };
  Rig crowded = rig_of({.slots = 4, .pages = 6, .context = 190, .rows = 37, .readouts = 9});
  Dice dice(7);
  crowded.storm(dice, 30);
  crowded.finish();
  EXPECT_GT(crowded.scheduler.stats().preemptions, 3);

  for (size_t id = 0; id < crowded.requests.size(); ++id) {
    Rig alone = rig_of({.slots = 1, .pages = 3, .context = 190, .rows = 190, .readouts = 190});
    alone.add(crowded.requests[id]);
    alone.finish();
    test::expect_same(crowded.replies[id], alone.replies[0]);
  }
}

}  // namespace
}  // namespace sluice
