#include "rig.h"

namespace sluice {
namespace {

using test::caching;
using test::Dice;
using test::kFakeVocabulary;
using test::Rig;
using ::testing::ElementsAre;
using Tokens = std::vector<Token>;

constexpr Capacity kRoomy{.slots = 40, .pages = 2000, .context = 6400, .rows = 8192, .readouts = 64};

Tokens operator+(Tokens head, const Tokens& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

Tokens first(const Tokens& tokens, int count) { return {tokens.begin(), tokens.begin() + count}; }

// Runs a request to its end, and returns how many of its tokens were cached.
int cached(Rig& rig, const Request& request) {
  const RequestId id = rig.add(request);
  rig.finish();
  test::expect_same(rig.replies[id], test::fake_reply(rig.requests[id]));
  return rig.replies[id].cached_tokens;
}

int rows_run(const Rig& rig) {
  size_t rows = 0;
  for (const Step& step : rig.steps) rows += step.tokens.size();
  return static_cast<int>(rows);
}

class Prefixes : public ::testing::Test {
 protected:
  // No two of these begin alike, within the vocabulary's size.
  Tokens fresh(int count) { return Tokens{drawn_++ % kFakeVocabulary} + dice_.tokens(count - 1, kFakeVocabulary); }

 private:
  Dice dice_{5};
  int drawn_ = 0;
};

class AnyModel : public Prefixes, public ::testing::WithParamInterface<bool> {
 protected:
  static bool recurrent() { return GetParam(); }
};

INSTANTIATE_TEST_SUITE_P(Cache, AnyModel, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "hybrid" : "attention"; });

TEST_P(AnyModel, FromTheThirdRequestASharedHeadOfAnyLengthIsCached) {
  for (const int shared : {1, 63, 64, 65, 100, 127, 128, 129, 500, 1400}) {
    Rig rig(kRoomy, caching(recurrent()));
    const Tokens head = fresh(shared);
    for (int i = 0; i < 5; ++i) {
      const bool hits = recurrent() ? i >= 2 && shared > 64 : i >= 1;
      EXPECT_EQ(cached(rig, {.prompt = head + fresh(900), .max_tokens = 2}), hits ? shared : 0) << shared << " " << i;
    }
  }
}

TEST_P(AnyModel, ATurnThatKeepsTheReplyComputesOnlyWhatIsNew) {
  for (const bool runs_ahead : {false, true}) {
    Rig rig(kRoomy, caching(recurrent()));
    rig.runs_ahead = runs_ahead;
    Request request{.prompt = fresh(300), .max_tokens = 20};
    cached(rig, request);
    // The last token of a reply was never a row, unless the reply stopped with a step already queued.
    request = {.prompt = rig.transcript(0) + fresh(50), .stop_tokens = fresh(20), .max_tokens = 500};
    EXPECT_EQ(cached(rig, request), 319);
    ASSERT_EQ(rig.replies[1].finish, FinishReason::stop);
    const Tokens history = rig.transcript(1);
    EXPECT_EQ(cached(rig, {.prompt = history + fresh(50)}), std::ssize(history) - (runs_ahead ? 0 : 1));
  }
}

TEST_P(AnyModel, ATurnThatRewritesTheReplyResumesWhereTheReplyBegan) {
  Rig rig(kRoomy, caching(recurrent()));
  const Tokens opening_think_tag = fresh(2);
  Tokens history;
  for (const int added : {5000, 200, 10, 1}) {
    const int before = static_cast<int>(history.size());
    history = history + fresh(added);
    EXPECT_EQ(cached(rig, {.prompt = history + opening_think_tag, .fork_position = before + added}), before);
  }
}

TEST_P(AnyModel, APromptIsCachedForALongerOneWithoutItsReply) {
  Rig rig(kRoomy, caching(recurrent()));
  const Tokens prompt = fresh(333);
  cached(rig, {.prompt = prompt});
  const Token other = (rig.replies[0].tokens[0].token + 1) % kFakeVocabulary;
  EXPECT_EQ(cached(rig, {.prompt = prompt + Tokens{other, other}}), 333);
}

TEST_F(Prefixes, AChangeNearTheEndCostsTheLastChunkAndThenOnlyItself) {
  Capacity capacity = kRoomy;
  capacity.rows = 512;
  Rig rig(capacity, caching());
  const Tokens head = fresh(4990);
  for (const int expected : {0, 4608, 4990}) EXPECT_EQ(cached(rig, {.prompt = head + fresh(10)}), expected);
}

TEST_P(AnyModel, HitsBetweenPagesAndChunksChangeNoReply) {
  for (const int rows : {37, 64, 100}) {
    Rig rig({.slots = 8, .pages = 100, .context = 1000, .rows = rows, .readouts = 8}, caching(recurrent()));
    const Request a{.prompt = fresh(701), .sampling = {.repetition_penalty = 1.1F}, .top_logprobs = 2};
    cached(rig, a);
    EXPECT_GE(cached(rig, {.prompt = first(a.prompt, 690) + fresh(30)}), 701 - rows - 64);
    EXPECT_GE(cached(rig, a), 701 - rows - 64);
  }
}

TEST_P(AnyModel, RequestsThatArriveTogetherShareOnePrefill) {
  for (const int rows : {100, 8192}) {
    Capacity capacity = kRoomy;
    capacity.rows = rows;
    Rig rig(capacity, caching(recurrent()));
    const Tokens head = fresh(1400);
    for (int i = 0; i < 20; ++i) rig.add({.prompt = head + fresh(90), .max_tokens = 1});
    rig.finish_and_check();
    EXPECT_EQ(rows_run(rig), 1400 + 20 * 90);
  }
}

TEST_P(AnyModel, ChoicesShareOnePrefillAndItsPages) {
  Rig rig({.slots = 9, .pages = 40, .context = 1100, .rows = 2000, .readouts = 9}, caching(recurrent()));
  const Tokens prompt = fresh(1000);
  for (uint64_t seed = 0; seed < 8; ++seed) rig.add({.prompt = prompt, .sampling = {.seed = seed}, .max_tokens = 5});
  rig.advance();
  EXPECT_THAT(rig.advance(), ElementsAre(1, 1, 1, 1, 1, 1, 1, 1));
  EXPECT_EQ(rig.scheduler.stats().used_pages, 15 + 8);
  rig.finish_and_check();
  EXPECT_EQ(rows_run(rig), 999 + 8 * 5);
}

TEST_P(AnyModel, FollowersHoldNobodyUpAndOutliveTheirLeader) {
  Capacity capacity = kRoomy;
  capacity.rows = 100;
  Rig rig(capacity, caching(recurrent()));
  const Request request{.prompt = fresh(1000), .max_tokens = 1};
  for (int i = 0; i < 30; ++i) rig.add(request);
  rig.add({.prompt = fresh(10), .max_tokens = 1});
  EXPECT_THAT(rig.advance(), ElementsAre(90, 10));
  rig.scheduler.cancel(0);
  rig.finish_and_check();
  EXPECT_EQ(rows_run(rig), 999 + 29 + 10);
}

TEST_P(AnyModel, AnUrgentRequestDoesNotWaitForAnother) {
  Capacity capacity = kRoomy;
  capacity.rows = 100;
  Rig rig(capacity, caching(recurrent()));
  const Tokens prompt = fresh(1000);
  rig.add({.prompt = prompt});
  rig.advance();
  rig.add({.prompt = prompt, .priority = -1});
  rig.advance();
  EXPECT_EQ(rig.scheduler.stats().running, 2);
  rig.finish_and_check();
}

TEST_P(AnyModel, UnrelatedPromptsTakeTheSameStepsAsWithoutTheCache) {
  const Capacity capacity{.slots = 6, .pages = 90, .context = 1100, .rows = 700, .readouts = 6};
  Rig with(capacity, caching(recurrent()));
  Rig without(capacity);
  for (int i = 0; i < 20; ++i) {
    const Request request{.prompt = fresh(1024), .max_tokens = 1 + i};
    with.add(request);
    without.add(request);
  }
  while (!without.scheduler.idle()) ASSERT_EQ(with.advance(), without.advance());
  size_t copies = 0;
  for (const Step& step : with.steps) copies += step.state_copies.size() + step.page_copies.size();
  EXPECT_LE(copies, recurrent() ? 2 * 20 : 0);
}

TEST_P(AnyModel, AScoredPromptIsComputedWholeAndStillCached) {
  Rig rig(kRoomy, caching(recurrent()));
  const Request scored{.prompt = fresh(300), .max_tokens = 0, .prompt_top_logprobs = 1};
  for (int i = 0; i < 3; ++i) EXPECT_EQ(cached(rig, scored), 0);
  EXPECT_EQ(cached(rig, {.prompt = scored.prompt}), 299);
}

TEST_P(AnyModel, SaltsShareNothing) {
  Rig rig(kRoomy, caching(recurrent()));
  const Tokens prompt = fresh(300);
  for (const char* salt : {"", "a", "b"}) rig.add({.prompt = prompt, .max_tokens = 1, .cache_salt = salt});
  EXPECT_THAT(rig.advance(), ElementsAre(300, 300, 300));
  rig.finish();
  EXPECT_EQ(cached(rig, {.prompt = prompt + fresh(5), .cache_salt = "c"}), 0);
  EXPECT_EQ(cached(rig, {.prompt = prompt + fresh(5), .cache_salt = "a"}), 300);
  EXPECT_EQ(rig.scheduler.stats().cache_queries, 3 * 300 + 2 * 305);
  EXPECT_EQ(rig.scheduler.stats().cache_hits, 300);

  rig.scheduler.reset_prefix_cache();
  EXPECT_EQ(cached(rig, {.prompt = prompt + fresh(5), .cache_salt = "a"}), 0);
}

TEST_P(AnyModel, APreemptedRequestResumesWhereItWas) {
  Rig rig({.slots = 2, .pages = 20, .context = 640, .rows = 640, .readouts = 1, .spare_slots = 1},
          caching(recurrent()));
  rig.add({.prompt = fresh(300), .max_tokens = 40});
  for (int i = 0; i < 5; ++i) rig.advance();
  rig.add({.prompt = fresh(12), .max_tokens = 1, .priority = -1});
  rig.finish_and_check();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 1);
  EXPECT_EQ(rows_run(rig), 339 + 12);
  EXPECT_EQ(rig.replies[0].cached_tokens, 0);
}

TEST_P(AnyModel, OneSlotAndOneContextAreEnoughForAConversation) {
  Rig rig({.slots = 1, .pages = 5, .context = 320, .rows = 320, .readouts = 1}, caching(recurrent()));
  cached(rig, {.prompt = fresh(260), .max_tokens = 11});
  EXPECT_EQ(cached(rig, {.prompt = rig.transcript(0) + fresh(20)}), 270);
  EXPECT_EQ(cached(rig, {.prompt = fresh(319)}), 0);
}

TEST_F(Prefixes, ALongPrefixOutlastsNewerShortOnesButNotForEver) {
  for (const int others : {10, 80}) {
    Rig rig({.slots = 3, .pages = 400, .context = 6400, .rows = 6400, .readouts = 3}, caching());
    const Tokens document = fresh(3000);
    cached(rig, {.prompt = document, .max_tokens = 1});
    for (int i = 0; i < others; ++i) cached(rig, {.prompt = fresh(100), .max_tokens = 1});
    EXPECT_EQ(cached(rig, {.prompt = document + fresh(5)}), others == 10 ? 3000 : 0);
  }
}

TEST_F(Prefixes, WithoutRecurrenceTheLeastRecentPrefixLosesItsLastPagesFirst) {
  Rig rig({.slots = 1, .pages = 12, .context = 640, .rows = 640, .readouts = 1}, caching(false));
  const Request a{.prompt = fresh(320), .max_tokens = 1}, b{.prompt = fresh(320), .max_tokens = 1};
  for (const Request& request : {a, b, a}) cached(rig, request);
  cached(rig, {.prompt = fresh(256), .max_tokens = 1});
  // That took the two free pages and two of b's, and the copy of a's last page takes one more.
  EXPECT_EQ(cached(rig, a), 319);
  EXPECT_EQ(cached(rig, b), 128);
}

TEST_F(Prefixes, ALongPromptThatChangesNearItsEndComputesOnlyItsTail) {
  SchedulingOptions options = caching();
  options.prefix_caching->step_rows = 60;
  Rig rig(kRoomy, options);
  const Tokens head = fresh(4990);
  for (const int expected : {0, 4968}) EXPECT_EQ(cached(rig, {.prompt = head + fresh(10)}), expected);
}

TEST_F(Prefixes, WhereAStepIsDearATailIsCutOnlyOnceEndsHaveChanged) {
  SchedulingOptions options = caching();
  options.prefix_caching->step_rows = 600;
  Rig rig(kRoomy, options);
  for (const int second : {0, 4968}) {
    const Tokens head = fresh(4990);
    for (const int expected : {0, second}) EXPECT_EQ(cached(rig, {.prompt = head + fresh(10)}), expected);
  }
}

// The device has room for one conversation, and the host for several.
constexpr Capacity kSpilling{
    .slots = 3, .pages = 20, .context = 1280, .rows = 1280, .readouts = 3, .host_slots = 12, .host_pages = 80};

int pages_spilled(const Rig& rig) {
  int count = 0;
  for (const Step& step : rig.steps) {
    for (const Step::Copy& copy : step.page_copies) count += copy.to >= kSpilling.pages ? 1 : 0;
  }
  return count;
}

TEST_P(AnyModel, ConversationsThatTakeTurnsComeBackFromHostMemory) {
  Rig rig(kSpilling, caching(recurrent()));
  std::vector<Tokens> histories{fresh(900), fresh(900), fresh(900)};
  for (int turn = 0; turn < 4; ++turn) {
    for (Tokens& history : histories) {
      EXPECT_EQ(cached(rig, {.prompt = history + fresh(50)}), turn == 0 ? 0 : std::ssize(history) - 1);
      history = rig.transcript(rig.requests.size() - 1);
    }
  }
  // Each page goes out once, and one that was not full once more in each turn.
  EXPECT_LE(pages_spilled(rig), 3 * (ceil_div(1164, kPageTokens) + 4));
  EXPECT_GT(rig.scheduler.stats().spilled_bytes, 0);

  EXPECT_EQ(cached(rig, {.prompt = histories[0], .cache_salt = "another"}), 0);
  rig.scheduler.reset_prefix_cache();
  EXPECT_EQ(rig.scheduler.stats().spilled_bytes, 0);
  EXPECT_EQ(cached(rig, {.prompt = histories[1]}), 0);
}

TEST_P(AnyModel, ShortPrefixesDoNotSpill) {
  SchedulingOptions options = caching(recurrent());
  options.prefix_caching->shortest_spill = 1000;
  Rig rig(kSpilling, options);
  for (int i = 0; i < 5; ++i) cached(rig, {.prompt = fresh(900)});
  EXPECT_EQ(rig.scheduler.stats().spilled_bytes, 0);
}

TEST_F(Prefixes, TheSnapshotsOfEarlierTurnsDoNotSpill) {
  Rig rig(kSpilling, caching());
  Tokens history;
  for (int turn = 0; turn < 8; ++turn) {
    cached(rig, {.prompt = history + fresh(100)});
    history = rig.transcript(turn);
  }
  EXPECT_EQ(rig.scheduler.stats().spilled_bytes, 0);
}

}  // namespace
}  // namespace sluice
