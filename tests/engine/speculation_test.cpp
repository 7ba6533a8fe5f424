#include "engine/speculation.h"

#include <cmath>

#include "rig.h"

namespace sluice {
namespace {

using test::Dice;
using test::kFakeVocabulary;
using test::Rig;
using ::testing::ElementsAre;
using Method = SpeculationOptions::Method;

TEST(SpeculativeConfig, ReadsWhatVllmDoes) {
  EXPECT_EQ(parse_speculation("none").method, Method::none);
  EXPECT_EQ(parse_speculation("auto").drafts, std::nullopt);
  const SpeculationOptions mtp = parse_speculation(R"({"method": "qwen3_next_mtp", "num_speculative_tokens": 2})");
  EXPECT_EQ(std::pair(mtp.method, mtp.drafts), std::pair(Method::mtp, std::optional(2)));
  const SpeculationOptions ngram = parse_speculation(R"({"model": "[ngram]", "prompt_lookup_max": 2, "method": null})");
  EXPECT_EQ(std::tuple(ngram.method, ngram.shortest_match, ngram.longest_match), std::tuple(Method::ngram, 2, 2));
  const SpeculationOptions block = parse_speculation(R"({"model": "a/b", "draft_tensor_parallel_size": 1})");
  EXPECT_EQ(std::pair(block.method, block.model), std::pair(Method::dflash, std::string("a/b")));
}

TEST(SpeculativeConfig, EachMistakeIsNamed) {
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {"on", "'on' is not supported"},
      {"[{}]", "a JSON object"},
      {R"({"method": "eagle3"})", "'eagle3'"},
      {R"({"method": 3})", "method must be a string"},
      {R"({"method": "dflash"})", "needs a model"},
      {R"({"method": "mtp", "model": "a/b"})", "only the method dflash"},
      {R"({"num_speculative_tokens": 0})", "from 1 to 15"},
      {R"({"num_speculative_tokens": 4294967297})", "from 1 to 15"},
      {R"({"num_speculative_tokens": 2.5})", "whole number"},
      {R"({"prompt_lookup_min": 5, "prompt_lookup_max": 4})", "at most prompt_lookup_max"},
      {R"({"rejection_sample_method": "synthetic"})", "'rejection_sample_method'"}};
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { parse_speculation(mistake.first); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr(mistake.second)));
  }
}

TEST(NgramIndex, FindsAnEarlierPassageWheneverThereIsOne) {
  Dice dice(1);
  for (const int shortest : {1, 2, 4}) {
    NgramIndex index(shortest, 6);
    std::vector<Token> tokens;
    while (tokens.size() < 600) {
      for (const Token token : dice.tokens(dice.between(1, 3), 4)) tokens.push_back(token);
      index.extend(tokens);
      const int length = std::max(shortest, index.matched());
      if (std::ssize(tokens) < length) continue;
      std::vector<Token> passage(tokens.end() - length, tokens.end());
      if (index.matched() > 0) passage.push_back(index.predict(tokens, 0));
      const auto earlier = std::span(tokens).first(tokens.size() - (index.matched() > 0 ? 0 : 1));
      ASSERT_EQ(index.matched() > 0,
                std::search(earlier.begin(), earlier.end(), passage.begin(), passage.end()) != earlier.end())
          << tokens.size();
    }
  }
}

TEST(NgramIndex, PrefersTheLongerMatchAndRepeatsAShortPeriod) {
  const auto next = [](const std::vector<Token>& tokens) {
    NgramIndex index(2, 8);
    index.extend(tokens);
    return std::vector{index.predict(tokens, 0), index.predict(tokens, 1), index.predict(tokens, 2)};
  };
  EXPECT_THAT(next({1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3}), ElementsAre(4, 5, 6));
  EXPECT_THAT(next({9, 1, 2, 1, 2}), ElementsAre(1, 2, 1));
}

constexpr Capacity kRoomy{.slots = 64, .pages = 2000, .context = 1024, .rows = 2048, .readouts = 256, .drafts = 7};

SchedulingOptions fixed(int drafts) {
  SchedulingOptions options = test::caching();
  options.speculation = {.method = Method::mtp, .drafts = drafts};
  options.most_drafted = kMaxDrafts;
  return options;
}

TEST(Drafts, AFixedLengthRunsAheadAndNeverPassesMaxTokens) {
  Rig rig(kRoomy, fixed(3));
  rig.fake().accuracy = 1;
  rig.add(10, 11);
  for (const int rows : {10, 4, 4, 2}) {
    EXPECT_THAT(rig.advance(), ElementsAre(rows));
    EXPECT_EQ(rig.scheduler.steps_in_flight(), 1);
  }
  rig.finish_and_check();
  const EngineStats stats = rig.scheduler.stats();
  EXPECT_THAT((std::vector{stats.steps, stats.verifications, stats.draft_tokens, stats.accepted_tokens}),
              ElementsAre(4, 3, 7, 7));
  EXPECT_THAT(stats.accepted_by_position, ElementsAre(3, 2, 2, 0, 0, 0, 0));
}

TEST(Drafts, AStopAnywhereInARunEndsTheReplyAndLeavesASnapshotOfIt) {
  Request request{.prompt = Dice(1).tokens(100, kFakeVocabulary), .max_tokens = 200, .top_logprobs = 1};
  const Update whole = test::fake_reply(request);
  for (int last = 0; last < 12; ++last) {
    Rig rig(kRoomy, fixed(3));
    rig.fake().accuracy = 1;
    request.stop_tokens = {whole.tokens[last].token};
    rig.add(request);
    rig.finish();
    EXPECT_EQ(rig.scheduler.stats().accepted_tokens, rig.scheduler.stats().draft_tokens);
    std::vector<Token> history = rig.transcript(0);
    history.push_back(0);
    rig.add({.prompt = history});
    rig.finish_and_check();
    EXPECT_EQ(rig.replies[1].cached_tokens, std::ssize(history) - 1);
  }
}

TEST(Drafts, APreemptedSequenceResumesWhereItWas) {
  Rig rig({.slots = 2, .pages = 20, .context = 640, .rows = 640, .readouts = 4, .spare_slots = 1, .drafts = 3},
          fixed(3));
  rig.add(300, 90);
  for (int i = 0; i < 5; ++i) rig.advance();
  rig.add(12, 1, -1);
  rig.finish_and_check();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 1);
  for (const Step& step : rig.steps) EXPECT_THAT(shape_of(step).prefill_rows, ::testing::AnyOf(0, 12, 300));
}

// Milliseconds of a step, shaped after measured ones.
struct Machine {
  const char* name;
  bool runs_ahead;
  double (*rows)(double);
  double pass;
};

const std::array kMachines{
    Machine{"dense on a GPU", true, [](double rows) { return std::max(6.3 + 0.1 * rows, 0.25 * rows); }, 0.3},
    Machine{"MoE on a GPU", true, [](double rows) { return 1.2 + 8 * (1 - std::pow(0.969, rows)) + 0.04 * rows; },
            0.12},
    Machine{"CPU", false, [](double rows) { return std::max(40 + 2 * rows, 7 * rows); }, 6},
    Machine{"bound by arithmetic", false, [](double rows) { return 5 * rows; }, 2}};

struct Workload {
  int clients = 1;
  double accuracy = 0;  // of the drafter
  float repeats = 0;    // the chance that a token is a copy
  std::optional<int> drafts;
  bool has_drafter = true;
};

// Simulated seconds to decode several rounds of requests. Steps vary by a tenth, now and then one takes thrice as long,
// and so does the first of each shape.
double seconds_for(const Machine& machine, const Workload& workload) {
  Capacity capacity = kRoomy;
  capacity.drafts = workload.drafts.value_or(capacity.drafts);
  Rig rig(capacity,
          {.speculation = {.drafts = workload.drafts}, .most_drafted = workload.has_drafter ? kMaxDrafts : 0});
  rig.runs_ahead = machine.runs_ahead;
  rig.fake().accuracy = workload.accuracy;
  Dice dice(3);
  double seconds = 0;
  std::set<std::pair<int, int>> shapes;
  rig.cost = [&](const Step& step) {
    const StepShape shape = shape_of(step);
    const double usual =
        1e-3 * (machine.rows(shape.rows()) + shape.drafted * machine.pass * (1 + shape.decodes() / 32.0));
    seconds += usual;
    const bool disturbed = shapes.emplace(shape.rows(), shape.drafted).second || dice.one_in(50);
    return usual * (disturbed ? 3 : dice.between(95, 105) / 100.0);
  };
  for (int round = 0; round < (workload.clients == 1 ? 12 : 4); ++round) {
    for (int i = 0; i < workload.clients; ++i) {
      rig.add({.prompt = {round, i}, .sampling = {.min_p = workload.repeats}, .max_tokens = 150});
    }
    rig.finish();
  }
  return seconds;
}

TEST(Drafts, NeverCostThreePercentAndComeCloseToTheBestFixedLength) {
  for (const Machine& machine : kMachines) {
    for (const int clients : {1, 4, 24}) {
      const double plain = seconds_for(machine, {.clients = clients, .drafts = 0});
      for (const double accuracy : {0.0, 0.4, 0.85}) {
        double best = plain;
        for (const int drafts : {1, 3, 6}) {
          if (accuracy > 0) best = std::min(best, seconds_for(machine, {clients, accuracy, 0, drafts}));
        }
        const double chosen = seconds_for(machine, {clients, accuracy});
        const std::string figures = sluice::format("{}, {} clients, accuracy {}: {:.3f} times plain; at best {:.3f}",
                                                   machine.name, clients, accuracy, plain / chosen, plain / best);
        EXPECT_LE(chosen, 1.03 * plain) << figures;
        EXPECT_LE(chosen, 1.15 * best) << figures;
      }
    }
  }
}

TEST(Drafts, PromisesThatAreNeverKeptCostLittle) {
  DraftPlanner planner({}, 0);
  Sequence sequence{.tokens = std::vector<Token>(20)};  // a copy that goes on for ever, yet no draft of it is accepted
  constexpr int kSteps = 1000;
  double seconds = 0;
  for (int step = 0; step < kSteps; ++step) {
    sequence.position = static_cast<int>(sequence.tokens.size()) - 1;
    sequence.drafts = {.room = 7};
    const DraftLoad load = planner.plan(std::array{&sequence}, 100, false);
    const double taken = 1 + 0.2 * load.drafts;
    seconds += taken;
    sequence.tokens.push_back(0);
    planner.observe_token(sequence);
    planner.observe_step(load, 0, taken);
  }
  EXPECT_GT(seconds, kSteps);
  EXPECT_LE(seconds, 1.03 * kSteps);
}

TEST(Drafts, CopiesSpeedUpRepetitiveTextWithoutADrafter) {
  for (const Machine& machine : kMachines) {
    const double plain = seconds_for(machine, {.drafts = 0});
    EXPECT_LE(seconds_for(machine, {.repeats = 0.5F, .has_drafter = false}), 1.03 * plain) << machine.name;
    const bool has_idle_arithmetic = machine.rows(2) < 2 * machine.rows(1);
    EXPECT_LE(seconds_for(machine, {.repeats = 0.98F, .has_drafter = false}),
              (has_idle_arithmetic ? 0.7 : 1.03) * plain)
        << machine.name;
  }
}

}  // namespace
}  // namespace sluice
