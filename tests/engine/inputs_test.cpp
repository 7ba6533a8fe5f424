// Windows, images and encoders, a rule at a time. traffic_test.cpp has them at random.
#include "engine/sizing.h"
#include "rig.h"

namespace sluice {
namespace {

using test::Dice;
using test::kFakeVocabulary;
using test::Rig;
using ::testing::ElementsAre;

constexpr int kWindow = 128;

Rig windowed_rig(int window_pages) {
  SchedulingOptions options = test::caching(false);
  options.window = kWindow;
  return Rig({.slots = 4, .pages = 400, .context = 4096, .rows = 256, .readouts = 4, .window_pages = window_pages},
             options);
}

std::vector<Token> joined(std::vector<Token> head, const std::vector<Token>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

TEST(Windows, LongSequencesRunTogetherInTheRoomOfTheirWindows) {
  Rig rig = windowed_rig(4 * (WindowPages::span(kWindow) + 1));
  for (int i = 0; i < 4; ++i) rig.add(1000, 300);
  rig.finish_and_check();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 0);
  EXPECT_TRUE(std::ranges::any_of(rig.steps, [](const Step& step) { return step.readouts.size() == 4; }));
}

TEST(Windows, AConversationResumesAfterLongStrangersHavePassed) {
  Rig rig = windowed_rig(24);
  const RequestId first = rig.add(1000, 20);
  rig.finish();
  rig.add(3000, 1);
  rig.finish();
  const RequestId next = rig.add({.prompt = joined(rig.transcript(first), {1, 2, 3})});
  rig.finish_and_check();
  EXPECT_EQ(rig.replies[next].cached_tokens, 1019);
}

TEST(Windows, ASharedHeadIsHitFromItsThirdUse) {
  Rig rig = windowed_rig(24);
  Dice dice(3);
  const std::vector<Token> head = dice.tokens(700, kFakeVocabulary);
  std::vector<int> hits;
  for (Token own = 0; own < 5; ++own) {
    const RequestId id = rig.add({.prompt = joined(joined(head, {own}), dice.tokens(2000, kFakeVocabulary))});
    rig.finish();
    hits.push_back(rig.replies[id].cached_tokens);
  }
  rig.finish_and_check();
  EXPECT_THAT(hits, ElementsAre(0, 0, 700, 700, 700));
}

TEST(Windows, ShareTheMemoryWithTheOrdinaryPages) {
  constexpr int64_t kMiB = 1 << 20;
  const Hardware card{
      .device = Device::cuda, .total_bytes = 80'000 * kMiB, .free_bytes = 80'000 * kMiB, .host_bytes = kMiB << 20};
  const auto fit = [&](const MemoryNeeds& needs, const EngineOptions& options) {
    const Capacity capacity = fit_capacity(wanted_capacity(Device::cuda, 131072, options), needs, card, options, 1024);
    const int64_t bytes = capacity.pages * needs.per_page + capacity.window_pages * needs.per_window_page;
    const int64_t room = options.kv_cache_memory_bytes.value_or(72'000 * kMiB - needs.weights);
    EXPECT_LE(bytes, room);
    EXPECT_GT(bytes, room - needs.per_window_page);
    EXPECT_GE(capacity.pages * kPageTokens, capacity.context);
    EXPECT_GE(capacity.window_pages, WindowPages::span(1024));
    EXPECT_EQ(capacity.host_pages, 0);
    return capacity;
  };
  // As Gemma 3 27B, whose context would not fit if all layers kept it.
  const MemoryNeeds mixed{.weights = 54'000 * kMiB, .per_page = 5 * kMiB, .per_window_page = 26 * kMiB};
  EXPECT_EQ(fit(mixed, {}).context, 131072);
  EXPECT_GT(fit(mixed, {.max_model_len = 2048}).window_pages, 32 * WindowPages::span(1024));
  EXPECT_LT(fit(mixed, {.kv_cache_memory_bytes = 2000 * kMiB}).context, 131072);
  EXPECT_EQ(fit({.weights = 54'000 * kMiB, .per_window_page = 8 * kMiB}, {}).context, 131072);
}

TEST(Images, TextPassesAnImageThatWaitsAndACachedOneIsNotEncodedAgain) {
  Rig rig({.slots = 4, .pages = 40, .context = 1000, .rows = 100, .readouts = 4}, test::caching(false));
  Dice dice(1);
  Request request{.prompt = dice.tokens(300, kFakeVocabulary), .images = {{10, dice.picture(16, 12)}}};
  rig.add(request);
  rig.add(7, 1);
  EXPECT_THAT(rig.advance(), ElementsAre(7));
  rig.finish();

  const RequestId again = rig.add(request);
  rig.finish();
  EXPECT_EQ(rig.replies[again].cached_tokens, 299);
  EXPECT_EQ(rig.encoded_images, 1);

  request.images[0].picture = dice.picture(16, 12);
  const RequestId other = rig.add(request);
  rig.finish_and_check();
  EXPECT_EQ(rig.replies[other].cached_tokens, 10);
}

TEST(Encoders, StepsAreFilledWithWholeInputs) {
  Rig rig({.slots = 8, .pages = 32, .context = 100, .rows = 100, .readouts = 8},
          {.pooled_width = test::kFakeWidth, .causal = false});
  for (const int length : {60, 50, 30, 10, 50, 100})
    rig.add({.prompt = std::vector<Token>(length), .pooled = Pooled::mean});
  EXPECT_THAT(rig.advance(), ElementsAre(60, 30, 10));
  EXPECT_THAT(rig.advance(), ElementsAre(50, 50));
  EXPECT_THAT(rig.advance(), ElementsAre(100));
  rig.finish_and_check();
}

}  // namespace
}  // namespace sluice
