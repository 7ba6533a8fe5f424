#include "engine/scheduler.h"

#include "rig.h"

namespace sluice {
namespace {

using test::Dice;
using test::kFakeVocabulary;
using test::Rig;
using ::testing::ElementsAre;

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
          {StallLimit{.rows = 900, .attention_span = 1000}});
  rig.add(6000, 1);
  EXPECT_THAT(rig.advance(), ElementsAre(2000));
  EXPECT_THAT(rig.advance(), ElementsAre());  // nothing is queued behind so long a step
  rig.add(5, 100);
  // At position 2000 a row costs three times as much as at 0, so about 300 fit, and these are cut to whole tiles.
  EXPECT_THAT(rig.advance(), ElementsAre(251, 5));
  EXPECT_THAT(rig.advance(), ElementsAre(1, 255));
  rig.scheduler.cancel(1);
  EXPECT_THAT(rig.advance(), ElementsAre(2000));
  rig.finish_and_check();
}

TEST(Scheduler, WhileALongPromptIsReadStreamsWaitAsLongAsTheLimitSaysOnAnyDevice) {
  for (const double row_seconds : {30e-6, 60e-6, 130e-6}) {
    Rig rig({.slots = 3, .pages = 1700, .context = 102'400, .rows = 8192, .readouts = 3},
            {StallLimit{.rows = 830, .attention_span = 100'000, .seconds = 0.12}});
    std::vector<double> waits;
    rig.cost = [&](const Step& step) {
      double seconds = 0.007;  // and attention is slower than the limit takes it to be
      for (const Step::Sequence& part : step.sequences) seconds += row_seconds * part.rows * (1 + part.position / 6e4);
      return waits.emplace_back(seconds);
    };
    rig.add(10, 2000);
    rig.advance();
    const RequestId book = rig.add(100'000, 1);
    for (int i = 0; i < 20; ++i) rig.advance();
    const RequestId question = rig.add(50, 1);
    while (!rig.replies[book].finish) rig.advance();
    EXPECT_LE(std::ranges::max(waits), 0.15);
    EXPECT_GE(waits[waits.size() / 2], 0.1);
    EXPECT_LE(rig.replies[question].queue_seconds + rig.replies[question].prefill_seconds, 0.3);
  }
}

TEST(Scheduler, TellsHowLongARequestQueuedAndHowLongItsPromptTook) {
  Rig rig({.slots = 1, .pages = 9, .context = 500, .rows = 100, .readouts = 1});
  rig.runs_ahead = false;
  rig.add(10, 3);
  const RequestId second = rig.add(150, 5);
  rig.finish();
  EXPECT_NEAR(rig.replies[second].queue_seconds, 0.03, 1e-9);
  EXPECT_NEAR(rig.replies[second].prefill_seconds, 0.02, 1e-9);
  const EngineStats stats = rig.scheduler.stats();
  EXPECT_THAT((std::vector{stats.steps, stats.step_rows, stats.steps_by_rows[0], stats.steps_by_rows[7]}),
              ElementsAre(9, 166, 6, 1));
}

TEST(Scheduler, AFailingConstraintEndsItsOwnRequestAlone) {
  Rig rig(kRoomy);
  const auto failing = std::make_shared<test::FakeConstraint>();
  failing->throws_at = 3;
  rig.add({.prompt = {1}, .constraint = failing});
  const RequestId other = rig.add({.prompt = {2}, .constraint = std::make_shared<test::FakeConstraint>()});
  rig.finish();
  EXPECT_EQ(rig.replies[0].finish, FinishReason::error);
  EXPECT_THAT(rig.replies[0].error, ::testing::HasSubstr("it was told to"));
  EXPECT_EQ(rig.replies[0].tokens.size(), 3);
  test::expect_same(rig.replies[other], test::fake_reply(rig.requests[other]));
}

TEST(Scheduler, ASlowConstraintCostsOthersLittle) {
  struct Slow final : Constraint {
    explicit Slow(double& clock) : now(clock) {}
    std::unique_ptr<Constraint> clone() const override { return std::make_unique<Slow>(now); }
    bool accept(Token /*token*/) override { return true; }
    void roll_back(int /*count*/) override {}
    bool fill(std::span<uint32_t> /*mask*/) override { return (now += 0.2) < 0; }
    double& now;
  };
  Rig rig(kRoomy);
  const RequestId slow = rig.add({.prompt = {1}, .max_tokens = 100, .constraint = std::make_shared<Slow>(rig.now)});
  const RequestId other = rig.add(5, 1000);
  while (!rig.replies[other].finish) rig.advance();
  EXPECT_LE(rig.now, 1.35 * 10);
  EXPECT_GE(rig.replies[slow].tokens.size(), 5);
  rig.finish();
  EXPECT_EQ(rig.replies[slow].tokens.size(), 100);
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
    const Capacity capacity = test::small_capacity(dice);
    Rig rig(capacity, {test::any_stall_limit(dice)});
    rig.storm(dice, 20);
    rig.finish_and_check();
    preemptions += rig.scheduler.stats().preemptions;

    // No slot has leaked if all can be filled again, as far as the pages go.
    for (int i = 0; i < capacity.slots; ++i) rig.add(1, 1);
    EXPECT_EQ(std::ssize(rig.advance()), std::min(capacity.slots, (capacity.pages + 1) / 2));
  }
  EXPECT_GT(preemptions, 100);
}

}  // namespace
}  // namespace sluice
