#include "engine/engine.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <thread>

#include "engine/sizing.h"
#include "fake_tower.h"
#include "replies.h"

namespace sluice {
namespace {

using test::FakeBackend;
using test::kFakeVocabulary;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

struct Submitted {
  RequestId id = 0;
  std::future<Update> reply;
};

Submitted submit(Engine& engine, const Request& request) {
  const auto reply = std::make_shared<Update>();
  const auto done = std::make_shared<std::promise<Update>>();
  std::future<Update> future = done->get_future();
  return {engine.submit(request,
                        [=](const Update& update) {
                          test::extend(*reply, update);
                          if (update.finish) done->set_value(*reply);
                        }),
          std::move(future)};
}

TEST(Engine, ServesManyThreadsInASmallCache) {
  const FakeBackend backend;
  Engine engine(test::fake_model(), backend,
                {.max_model_len = 200, .max_num_batched_tokens = 50, .kv_cache_memory_bytes = 8000});
  std::vector<std::jthread> clients(6);
  for (unsigned seed = 0; seed < clients.size(); ++seed) {
    clients[seed] = std::jthread([&engine, seed] {
      test::Dice dice(seed);
      for (int i = 0; i < 15; ++i) {
        const Request request = dice.request(kFakeVocabulary, 200);
        Submitted submitted = submit(engine, request);
        if (dice.one_in(4)) engine.cancel(submitted.id);
        test::expect_same(submitted.reply.get(), test::fake_reply(normalise(request, kFakeVocabulary, 200)));
      }
    });
  }
  clients.clear();
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.running + stats.waiting + stats.used_pages, 0);
  EXPECT_TRUE(engine.healthy());
}

TEST(Engine, QueuesAStepAheadOnAGpuButNotOnACpu) {
  for (const Device device : {Device::cuda, Device::cpu}) {
    FakeBackend backend;
    backend.device.device = device;
    int ahead = 0;
    backend.on_submit = [&](const Step& step) { ahead += step.tokens[0] == kLastSampled ? 1 : 0; };
    Engine engine(test::fake_model(), backend, {});
    submit(engine, {.prompt = {1, 2, 3}, .max_tokens = 5}).reply.get();
    EXPECT_EQ(ahead, device == Device::cuda ? 4 : 0);
  }
}

TEST(Engine, CachesPrefixesUntilResetUnlessToldNotTo) {
  const FakeBackend backend;
  const Request request{.prompt = test::Dice(1).tokens(100, kFakeVocabulary)};
  for (const bool enabled : {true, false}) {
    Engine engine(test::fake_model(), backend, {.enable_prefix_caching = enabled});
    EXPECT_EQ(submit(engine, request).reply.get().cached_tokens, 0);
    EXPECT_EQ(submit(engine, request).reply.get().cached_tokens, enabled ? 99 : 0);
    engine.reset_prefix_cache();
    EXPECT_EQ(submit(engine, request).reply.get().cached_tokens, 0);
  }
}

TEST(Engine, AFailedExecutorEndsEveryRequest) {
  FakeBackend backend;
  std::promise<void> all_submitted;
  backend.on_submit = [&](const Step& /*step*/) {
    all_submitted.get_future().wait();
    fail("the device fell off the bus");
  };
  Engine engine(test::fake_model(), backend, {.max_num_seqs = 1});
  std::array requests{submit(engine, {.prompt = {1}}), submit(engine, {.prompt = {2}})};
  all_submitted.set_value();
  for (Submitted& request : requests) {
    const Update reply = request.reply.get();
    EXPECT_EQ(reply.finish, FinishReason::error);
    EXPECT_THAT(reply.error, HasSubstr("fell off the bus"));
  }
  EXPECT_FALSE(engine.healthy());
  EXPECT_THAT([&] { submit(engine, {.prompt = {1}}); }, ThrowsMessage<Error>(HasSubstr("fell off the bus")));
}

// The tower goes on until it is told to end, so a stream that waited for it would never finish.
TEST(Engine, AStreamGoesOnWhileATowerRuns) {
  for (const Device device : {Device::cuda, Device::cpu}) {
    test::TowerBackend backend;
    backend.device.device = device;
    std::atomic<bool> began = false, may_end = false, in_part = false;
    std::atomic<int> overlaps = 0;
    backend.run_part = [&] {
      began = in_part = true;
      began.notify_one();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      in_part = false;
      return !may_end;
    };
    backend.on_submit = [&](const Step& /*step*/) { overlaps += in_part ? 1 : 0; };
    Engine engine(test::with_tower(test::fake_model()), backend, {});
    const Request seeing = test::with_black_picture({}, 5), text{.prompt = {1, 2, 3}, .max_tokens = 500};
    std::array twins{submit(engine, seeing), submit(engine, seeing)};
    began.wait(false);
    test::expect_same(submit(engine, text).reply.get(), test::fake_reply(text));
    may_end = true;
    for (Submitted& twin : twins) test::expect_same(twin.reply.get(), test::fake_reply(seeing));
    EXPECT_EQ(engine.stats().encoded_images, 1);
    EXPECT_TRUE(device == Device::cpu || overlaps == 0);
  }
}

TEST(Engine, ATowerThatFailsOrIsGivenUpHarmsNoOtherRequest) {
  for (const Device device : {Device::cuda, Device::cpu}) {
    test::TowerBackend backend;
    backend.device.device = device;
    std::atomic<int> parts = 0;
    backend.run_part = [&] {
      if (++parts == 1) fail("out of memory");
      parts.notify_one();
      return parts > 3;
    };
    Engine engine(test::with_tower(test::fake_model()), backend, {});
    const Request seeing = test::with_black_picture({}, 5);
    EXPECT_THAT(submit(engine, seeing).reply.get().error, HasSubstr("the vision tower has failed: out of memory"));
    test::expect_same(submit(engine, seeing).reply.get(), test::fake_reply(seeing));
    submit(engine, test::with_black_picture({}, 6));
    parts.wait(3);  // and this tower never ends, but the engine does
  }
}

TEST(Engine, ItsEndCancelsWhatIsUnfinished) {
  const FakeBackend backend;
  std::vector<Submitted> requests(50);
  {
    Engine engine(test::fake_model(), backend, {.max_num_seqs = 1});
    for (Submitted& request : requests) request = submit(engine, {.prompt = {1}, .max_tokens = 4000});
  }
  EXPECT_EQ(requests.back().reply.get().finish, FinishReason::cancelled);
}

TEST(Engine, AModelThatDoesNotFitIsNeverLoaded) {
  FakeBackend backend;
  backend.needs.weights = 2 << 20;
  EXPECT_THAT([&] { Engine(test::fake_model(), backend, {}); },
              ThrowsMessage<Error>(AllOf(HasSubstr("2.00 MiB of it weights"), HasSubstr("quantised checkpoint"))));
  EXPECT_EQ(backend.loads, 0);
}

TEST(Request, EachMistakeNamesItsField) {
  const std::vector<std::pair<std::string, Request>> mistakes{
      {"prompt", {}},
      {"prompt", {.prompt = {kFakeVocabulary}}},
      {"prompt", {.prompt = {kLastSampled}}},
      {"prompt", {.prompt = std::vector<Token>(100)}},
      {"max_tokens", {.prompt = {1}, .max_tokens = -1}},
      {"min_tokens", {.prompt = {1}, .max_tokens = 2, .min_tokens = 3}},
      {"cache_salt", {.prompt = {1}, .cache_salt = std::string(1025, 'x')}},
      {"temperature", {.prompt = {1}, .sampling = {.temperature = NAN}}},
      {"top_p", {.prompt = {1}, .sampling = {.top_p = 0}}},
      {"top_k", {.prompt = {1}, .sampling = {.top_k = -2}}},
      {"min_p", {.prompt = {1}, .sampling = {.min_p = 2}}},
      {"repetition_penalty", {.prompt = {1}, .sampling = {.repetition_penalty = 0}}},
      {"presence_penalty", {.prompt = {1}, .sampling = {.presence_penalty = 3}}},
      {"top_logprobs", {.prompt = {1}, .top_logprobs = 5'000'000}},
      {"prompt_logprobs", {.prompt = {1}, .prompt_top_logprobs = -2}},
      {"logit_bias", {.prompt = {1}, .biases = {{kFakeVocabulary, 1}}}},
      {"logit_bias", {.prompt = {1}, .biases = {{1, INFINITY}}}},
      {"logit_bias", {.prompt = {1}, .biases = std::vector<LogitBias>(kMaxLogitBiases + 1)}},
      {"logit_bias", {.prompt = {1}, .stop_tokens = test::Dice(1).tokens(5000, kFakeVocabulary), .min_tokens = 1}},
  };
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { normalise(mistake.second, kFakeVocabulary, 100); },
                ::testing::Throws<BadRequest>(::testing::Property(&BadRequest::field, mistake.first)));
  }
}

TEST(Request, IsCutToTheContextAndBansItsStopsUntilMinTokens) {
  const Request request = normalise(
      {.prompt = std::vector<Token>(90), .stop_tokens = {7, 3, 7, 1000}, .max_tokens = INT32_MAX, .min_tokens = 4},
      kFakeVocabulary, 100);
  EXPECT_EQ(request.max_tokens, 10);
  EXPECT_THAT(request.stop_tokens, ::testing::ElementsAre(3, 7));
  ASSERT_EQ(request.biases.size(), 2);
  EXPECT_EQ(request.biases[0].until, 94);
  EXPECT_EQ(request.biases[0].bias, -INFINITY);
}

constexpr int64_t kMiB = 1 << 20, kGiB = 1 << 30;

// A 27B hybrid on a card of which 72 GiB may be used.
struct Sizing : ::testing::Test {
  Hardware hardware{.name = "card", .device = Device::cuda, .total_bytes = 80 * kGiB, .free_bytes = 79 * kGiB};
  MemoryNeeds needs{.weights = 22 * kGiB, .workspace = 2 * kGiB, .per_slot = 128 * kMiB, .per_page = 4 * kMiB};

  Capacity fit(const EngineOptions& options) const {
    return fit_capacity(wanted_capacity(hardware.device, 262144, options), needs, hardware, options);
  }

  void expect_refusal(const EngineOptions& options, const std::string& message) const {
    EXPECT_THAT([&] { fit(options); }, ThrowsMessage<Error>(HasSubstr(message)));
  }
};

TEST_F(Sizing, DefaultsFillAGpu) {
  const Capacity capacity = fit({});
  EXPECT_THAT((std::vector{capacity.slots, capacity.pages, capacity.context, capacity.rows, capacity.readouts}),
              ::testing::ElementsAre(256, 4096, 262144, 8192, 256));
  EXPECT_EQ(fit({.max_num_seqs = 128, .enable_prefix_caching = false}).pages, 8192);
  EXPECT_EQ(fit({.max_model_len = 4096, .kv_cache_memory_bytes = kGiB}).pages, 256);
}

TEST_F(Sizing, SnapshotsGetSlotsOfTheirOwnOnlyWhenFewRunOrMemoryIsLeft) {
  EXPECT_EQ(fit({}).spare_slots, 0);
  EXPECT_EQ(fit({.max_num_seqs = 128}).spare_slots, 16);
  EXPECT_EQ(fit({.max_model_len = 4096, .max_num_seqs = 1}).spare_slots, 32);
  EXPECT_EQ(fit({.max_num_seqs = 1, .enable_prefix_caching = false}).slots, 1);
}

TEST_F(Sizing, LargeWeightsCostSlotsAndThenContext) {
  needs.weights = 40 * kGiB;
  EXPECT_EQ(fit({}).slots, 112);
  EXPECT_EQ(fit({}).context, 262144);
  needs.weights = 52 * kGiB;
  EXPECT_EQ(fit({}).slots, 48);
  EXPECT_EQ(fit({}).context, 196608);
  expect_refusal({.max_model_len = 196609}, "use at most 196608");
  EXPECT_EQ(fit({.max_model_len = 196608}).context, 196608);
}

TEST_F(Sizing, ACpuTakesLittleOfALargeMemory) {
  hardware.device = Device::cpu;
  EXPECT_EQ(fit({.max_model_len = 8192}).pages, 1024);
  EXPECT_EQ(fit({}).pages, 4096);
  EXPECT_EQ(fit({}).sequences(), 32);
  EXPECT_EQ(fit({}).spare_slots, 8);
}

TEST_F(Sizing, ADeviceWithMemoryOfItsOwnSpillsIntoATenthOfTheHosts) {
  EXPECT_EQ(fit({.spill_bytes = 12 * kGiB}).host_pages, 0);
  hardware.host_bytes = 120 * kGiB;
  const Capacity capacity = fit({});
  EXPECT_THAT((std::vector{capacity.host_slots, capacity.host_pages}), ::testing::ElementsAre(32, 2048));
  EXPECT_EQ(fit({.spill_bytes = 100 * kMiB}).host_pages, 0);
}

TEST_F(Sizing, RefusalsNameTheRemedy) {
  expect_refusal({.max_model_len = 262145}, "VLLM_ALLOW_LONG_MAX_MODEL_LEN");
  expect_refusal({.max_num_seqs = 1000}, "use at most 383");
  expect_refusal({.max_num_seqs = 9, .max_num_batched_tokens = 8}, "must be at least --max-num-seqs");
  expect_refusal({.kv_cache_memory_bytes = 70 * kGiB}, "--kv-cache-memory-bytes must be between");
  expect_refusal({.gpu_memory_utilization = 0.2}, "raise --gpu-memory-utilization");
  expect_refusal({.gpu_memory_utilization = 90}, "at most 1");
  hardware.free_bytes = 10 * kGiB;
  expect_refusal({}, "stop other programs");
}

TEST_F(Sizing, WhateverIsAcceptedFitsAndHoldsAContext) {
  test::Dice dice(3);
  int accepted = 0;
  for (int i = 0; i < 3000 && !HasFailure(); ++i) {
    hardware.device = dice.one_in(2) ? Device::cpu : Device::cuda;
    needs = {.weights = dice.between(1, 73'000) * kMiB,
             .workspace = dice.between(0, 3000) * kMiB,
             .per_slot = dice.one_in(4) ? 0 : dice.between(1, 900) * kMiB,
             .per_page = dice.one_in(9) ? 0 : dice.between(1, 200) * kMiB};
    EngineOptions options;
    if (dice.one_in(3)) options.max_model_len = dice.between(1, 40'000);
    if (dice.one_in(3)) options.max_num_seqs = dice.between(1, 600);
    if (dice.one_in(3)) options.kv_cache_memory_bytes = dice.between(1, 30'000) * kMiB;
    try {
      const Capacity got = fit(options);
      ++accepted;
      EXPECT_LE(needs.weights + needs.workspace + got.slots * needs.per_slot + got.pages * needs.per_page,
                options.kv_cache_memory_bytes ? hardware.free_bytes : 72 * kGiB);
      EXPECT_GE(int64_t{got.pages} * kPageTokens, got.context);
      EXPECT_TRUE(got.context >= 1 && got.sequences() >= 1 && got.readouts >= got.sequences() &&
                  got.rows >= got.readouts);
      EXPECT_EQ(got.context, options.max_model_len.value_or(got.context));
      EXPECT_EQ(got.sequences(), options.max_num_seqs.value_or(got.sequences()));
    } catch (const Error& refusal) {
      EXPECT_THAT(refusal.what(), ::testing::AnyOf(HasSubstr("--"), HasSubstr("checkpoint")));
    }
  }
  EXPECT_GT(accepted, 1500);
}

TEST(StallLimit, StartsAtHalfOfWhatTheDeviceCouldComputeInItsTime) {
  FakeBackend backend;
  const Capacity capacity{.context = 4096, .rows = 8192};
  EXPECT_FALSE(plan_stall_limit({}, backend, {}, capacity));
  backend.device.flops_per_second = 2e10;
  const StallLimit limit = plan_stall_limit({}, backend, {}, capacity).value();
  EXPECT_EQ(limit.rows, 1200);
  EXPECT_EQ(limit.attention_span, 1000);
}

}  // namespace
}  // namespace sluice
