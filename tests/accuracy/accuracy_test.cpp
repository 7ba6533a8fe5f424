// Whole models against transformers in float32, whose results tools/make_expected.py wrote. The rule: the mean distance
// of a passage's log probabilities is at most twice that of transformers' own bfloat16 run, in which the inputs of FP8
// weights are rounded as the checkpoint asks if Sluice rounds them.
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <latch>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/hub.h"
#include "engine/engine.h"
#include "support/backends.h"
#include "support/checkpoints.h"

namespace sluice::test {
namespace {

using Names = std::vector<std::string>;
using Tokens = std::vector<Token>;
using Scores = std::vector<ScoredToken>;

// The reference back end is slow, but as wide as transformers. It gets less text and a far tighter limit.
constexpr int kReferenceTokens = 140;
constexpr double kReferenceLimit = 2e-4;

// The scores of each request's prompt, then of its output. They arrive together, so that their steps are the same
// in every run: other batches round differently, which can tip a near tie between experts.
std::vector<Scores> serve(Engine& engine, const std::vector<Request>& requests) {
  std::vector<Scores> scores(requests.size());
  std::latch finished(std::ssize(requests));
  std::vector<std::pair<Request, Listener>> all;
  for (size_t i = 0; i < requests.size(); ++i) {
    all.emplace_back(requests[i], [&, i](const Update& update) {
      EXPECT_EQ(update.error, "");
      scores[i].insert(scores[i].end(), update.prompt_scores.begin(), update.prompt_scores.end());
      scores[i].insert(scores[i].end(), update.tokens.begin(), update.tokens.end());
      if (update.finish) finished.count_down();
    });
  }
  engine.submit(std::move(all));
  finished.wait();
  return scores;
}

// Scores all of `tokens`, and makes the engine generate those after the prompt: each has a large bias at its own
// position alone. Log probabilities come from the raw logits, so the biases leave them as they are.
Request dictate(const Tokens& tokens, int prompt_size) {
  constexpr float kForce = 1000;
  const int size = static_cast<int>(tokens.size());
  Request request{.prompt = {tokens.begin(), tokens.begin() + prompt_size},
                  .sampling = {.temperature = 0},
                  .max_tokens = size - prompt_size,
                  .top_logprobs = 0,
                  .prompt_top_logprobs = 0};
  for (int position = prompt_size; position < size; ++position) {
    request.biases.push_back({tokens[position], kForce, position + 1});
    request.biases.push_back({tokens[position], -kForce, position});
  }
  return request;
}

class OnCheckpoint : public OnBackend<std::tuple<BackendKind, std::string>> {
 protected:
  void SetUp() override {
    OnBackend::SetUp();
    if (IsSkipped()) return;
    if (name().find('/') == std::string::npos) {
      folder_ = find_checkpoint(name()).value_or("");
      if (folder_.empty()) GTEST_SKIP() << name() << " is not in ../shared/checkpoints";
      return;
    }
    try {
      setenv("HF_HUB_OFFLINE", "1", 1);
      folder_ = locate_model(name());
    } catch (const Error&) {
      GTEST_SKIP() << name() << " is not in the Hugging Face cache; `sluice pull` fetches it";
    }
  }

  static const std::string& name() { return std::get<std::string>(GetParam()); }
  bool on_reference() const { return kind().name == kReference.name; }
  Model load() const { return load_model(folder_, LoadFormat::safetensors); }

  std::filesystem::path folder_;
};

class Passage : public OnCheckpoint {
 protected:
  void SetUp() override {
    OnCheckpoint::SetUp();
    if (IsSkipped()) return;
    const Json expected = read_json("tests/data/expected/" + name().substr(name().find('/') + 1) + ".json");
    expected.at("tokens").get_to(tokens_);
    expected.at("logprobs").get_to(logprobs_);
    limit_ = on_reference() ? kReferenceLimit : 2 * expected.at("bfloat16_distance").get<double>();
    if (on_reference()) tokens_.resize(kReferenceTokens);
    const bool rounds = kind().device == Device::cuda && expected.contains("fp8_inputs_distance");
    large_step_limit_ = rounds ? 2 * expected.at("fp8_inputs_distance").get<double>() : limit_;
    lossy_limit_ = 2 * expected.value("nvfp4_in_fp8_distance", 0.0);
  }

  int size() const { return static_cast<int>(tokens_.size()); }
  int pages() const { return ceil_div(size(), kPageTokens); }
  EngineOptions options(int rows) const {
    return {.max_model_len = size(), .max_num_seqs = 4, .max_num_batched_tokens = rows};
  }

  // Different text, so that reading a neighbour's state or pages shows.
  Tokens other_text(int count) const { return {tokens_.rbegin(), tokens_.rbegin() + count}; }

  void expect_accurate(const Scores& scores, double limit) const {
    ASSERT_EQ(scores.size(), tokens_.size() - 1);
    double distance = 0;
    for (size_t i = 0; i < scores.size(); ++i) {
      ASSERT_EQ(scores[i].token, tokens_[i + 1]) << i;
      distance += std::abs(scores[i].logprob - logprobs_[i]) / static_cast<double>(scores.size());
    }
    std::cout << sluice::format("distance {:.6f}, limit {:.6f}\n", distance, limit);
    EXPECT_LE(distance, limit);
  }

  Tokens tokens_;
  std::vector<double> logprobs_;
  double limit_ = 0, large_step_limit_ = 0, lossy_limit_ = 0;
};

TEST_P(Passage, Alone) {
  Engine engine(load(), backend(), options(size()));
  expect_accurate(serve(engine, {dictate(tokens_, size())}).front(), large_step_limit_);
}

TEST_P(Passage, AloneWithoutFp8Inputs) {
  if (large_step_limit_ == limit_) GTEST_SKIP() << "no input is rounded to FP8 here anyway";
  EngineOptions exact = options(size());
  exact.precision[Role::fp8_prefill] = DType::bf16;
  Engine engine(load(), backend(), exact);
  expect_accurate(serve(engine, {dictate(tokens_, size())}).front(), limit_);
}

// In one step, since the engine scores prompts in slices too small for it.
TEST_P(Passage, AloneWithNvfp4InFp8) {
  if (kind().device != Device::cuda || lossy_limit_ == 0) GTEST_SKIP() << "it takes dense NVFP4 weights and a GPU";
  const Model model = load();
  const int rows = size() - 1;
  const auto executor = backend().load(model.program, precision({{Role::nvfp4_prefill, DType::fp8}}),
                                       {.slots = 1, .pages = pages(), .context = rows, .rows = rows, .readouts = rows});
  Step step{.admissions = {{}}, .sequences = {{.rows = rows}}, .tokens = {tokens_.begin(), tokens_.end() - 1}};
  for (int index = 0; index < ceil_div(rows, kPageTokens); ++index)
    step.pages.push_back({.index = index, .page = index});
  for (int row = 0; row < rows; ++row)
    step.readouts.push_back({.row = row, .token = tokens_[row + 1], .top_logprobs = 0});
  executor->submit(step);
  expect_accurate(executor->collect(), lossy_limit_);
  EXPECT_GT(std::ranges::count(executor->last_plan().launches, "round_weights", &Launch::kernel), 0);
}

TEST_P(Passage, Batched) {
  Engine engine(load(), backend(), options(2 * size()));
  const std::vector<Request> requests{dictate(other_text(20), 3), dictate(other_text(size() / 7), size() / 8),
                                      dictate(tokens_, size()), dictate(other_text(9), 9)};
  expect_accurate(serve(engine, requests)[2], large_step_limit_);
}

TEST_P(Passage, Chunked) {
  Engine engine(load(), backend(), options(37));
  expect_accurate(serve(engine, {dictate(tokens_, size())}).front(), limit_);
}

// Two sequences start together in a cache that cannot hold both to their ends, and the passage has to give way.
TEST_P(Passage, Preempted) {
  Model model = load();
  EngineOptions tight = options(size());
  const Capacity any{.slots = 1, .context = size(), .rows = 1, .readouts = 1};
  tight.kv_cache_memory_bytes = (pages() + 1) * backend().memory(model.program, precision(), any).per_page;
  Engine engine(std::move(model), backend(), tight);
  const int prompt_size = size() * 3 / 10;
  Request passage = dictate(tokens_, prompt_size);
  passage.priority = 1;
  const Tokens neighbour = other_text((pages() + 1) / 2 * kPageTokens + 8);
  expect_accurate(serve(engine, {dictate(neighbour, prompt_size), passage}).back(), large_step_limit_);
  EXPECT_GT(engine.stats().preemptions, 0);
}

// A row that is alone in its sequence takes the decode kernels.
TEST_P(Passage, DecodedRowByRow) {
  const Model model = load();
  const auto executor = backend().load(model.program, precision(),
                                       {.slots = 1, .pages = pages(), .context = size(), .rows = 1, .readouts = 1});
  Scores scores;
  for (int position = 0; position + 1 < size(); ++position) {
    Step step{.sequences = {{.position = position, .rows = 1}},
              .tokens = {tokens_[position]},
              .readouts = {{.token = tokens_[position + 1], .top_logprobs = 0}}};
    if (position == 0) step.admissions.emplace_back();
    const int index = position / kPageTokens;
    if (position % kPageTokens == 0) step.pages.push_back({.index = index, .page = pages() - 1 - index});
    executor->submit(step);
    scores.push_back(executor->collect().at(0));
  }
  expect_accurate(scores, limit_);
}

using Greedy = OnCheckpoint;

// A reply may part from transformers' only at a near tie.
TEST_P(Greedy, RepliesAreThoseOfTransformers) {
  constexpr double kBfloat16Error = 0.04;  // the most by which transformers' bfloat16 run moves a chosen token
  const double limit = on_reference() ? kReferenceLimit : 2 * kBfloat16Error;
  EngineOptions options{.max_model_len = 1024, .max_num_seqs = 32, .max_num_batched_tokens = 512};
  if (kind().device == Device::cuda) options.precision[Role::fp8_prefill] = DType::bf16;  // as in reference.json
  Engine engine(load(), backend(), options);
  const Json file = read_json(folder_ / "reference.json");
  std::vector<const Json*> cases;
  std::vector<Request> requests;
  for (const Json& expected : file.at("cases")) {
    if (on_reference() && expected["prompt_ids"].size() + expected["output_ids"].size() > 40) continue;
    cases.push_back(&expected);
    requests.push_back({.prompt = expected["prompt_ids"].get<Tokens>(),
                        .sampling = {.temperature = 0},
                        .stop_tokens = engine.model().eos_tokens,
                        .max_tokens = 64,
                        .top_logprobs = 0});
  }
  ASSERT_FALSE(cases.empty());

  const std::vector<Scores> replies = serve(engine, requests);
  double largest = 0;
  int identical = 0;
  for (size_t c = 0; c < cases.size(); ++c) {
    const Json& expected = *cases[c];
    const auto tokens = expected["output_ids"].get<Tokens>();
    const Scores& reply = replies[c];
    size_t i = 0;
    for (; i < tokens.size() && reply.at(i).token == tokens[i]; ++i) {
      largest = std::max(largest, std::abs(reply[i].logprob - expected["top_logprobs"][i][0][1].get<double>()));
    }
    if (i < tokens.size()) {
      EXPECT_LE(expected["margin"][i].get<double>(), limit) << expected["name"] << " parts at token " << i;
    } else {
      EXPECT_EQ(reply.size(), tokens.size()) << expected["name"];
      ++identical;
    }
  }
  std::cout << sluice::format("{} of {} identical, largest distance {:.6f}, limit {:.6f}\n", identical, cases.size(),
                              largest, limit);
  EXPECT_LE(largest, limit);
}

std::string case_name(const ::testing::TestParamInfo<OnCheckpoint::ParamType>& info) {
  std::string name = sluice::format("{}_{}", std::get<0>(info.param).name, std::get<1>(info.param));
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

// Every checkpoint on the fast back ends, and `on_reference` on the slow one too.
auto cases(const Names& checkpoints, const Names& on_reference) {
  std::vector<OnCheckpoint::ParamType> cases;
  for (const std::string& name : on_reference) cases.emplace_back(kReference, name);
  for (const BackendKind& kind : {kCpu, kCuda}) {
    for (const std::string& name : checkpoints) cases.emplace_back(kind, name);
  }
  return ::testing::ValuesIn(cases);
}

Names tiny() {
  return {"qwen3-nvfp4a16",  "qwen3_5-dense",     "qwen3_5-dense-nvfp4", "qwen3_5-moe",
          "qwen3_5-moe-fp8", "qwen3_5-moe-nvfp4", "kimi-linear"};
}

INSTANTIATE_TEST_SUITE_P(Tiny, Passage, cases(tiny(), {"qwen3-nvfp4a16", "qwen3_5-moe-nvfp4", "kimi-linear"}),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Tiny, Greedy, cases(tiny(), tiny()), case_name);
INSTANTIATE_TEST_SUITE_P(Gguf, Passage, cases({"qwen3_5-dense-Q8_0", "qwen3_5-moe-Q8_0"}, {"qwen3_5-dense-Q8_0"}),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Released, Passage, cases({"HuggingFaceTB/SmolLM2-135M-Instruct"}, {}), case_name);

}  // namespace
}  // namespace sluice::test
