// Drafters against PyTorch, whose logits tools/make_drafts.py wrote, and their acceptance against vLLM's.
#include <iostream>

#include "backends/reference/ops.h"
#include "base/json.h"
#include "models/model.h"
#include "nn/drafters.h"
#include "runtime/traffic.h"
#include "support/backends.h"
#include "support/checkpoints.h"
#include "support/failure.h"
#include "support/safetensors_file.h"
#include "support/scratch_folder.h"

namespace sluice::test {
namespace {

using Tokens = std::vector<Token>;

constexpr int kDrafts = 3;
constexpr int kPages = 16;

// Greedy decoding of one sequence, a step at a time.
class Decoder {
 public:
  Decoder(const Backend& backend, const Program& program, const Precision& precision)
      : executor_(backend.load(program, precision,
                               {.slots = 1,
                                .pages = kPages,
                                .context = kPages * kPageTokens,
                                .rows = kPages * kPageTokens,
                                .readouts = 1 + kDrafts,
                                .drafts = kDrafts})),
        mask_(mask_words(program.vocab_size()), ~0U) {}

  // Returns the sample that follows.
  Token start(const Tokens& prompt) {
    length_ = static_cast<int>(prompt.size());
    Step step{.admissions = {{.sampling = {.temperature = 0}}},
              .sequences = {{.rows = length_}},
              .tokens = prompt,
              .readouts = {{.row = length_ - 1}}};
    for (int page = 0; page < kPages; ++page) step.pages.push_back({0, page, page});
    executor_->submit(step);
    return executor_->collect().front().token;
  }

  // Returns the accepted drafts and the sample after them.
  Tokens verify(Token token, int count) {
    Step step{.sequences = {{.position = length_, .rows = 1 + count, .drafts = count, .drafted = count}}};
    for (int row = 0; row <= count; ++row) {
      step.tokens.push_back(row == 0 ? token : kDraft);
      step.readouts.push_back({.row = row, .masked = row == 0});
    }
    executor_->submit(step);
    drafts_ = executor_->await_drafts();
    executor_->supply_masks(mask_);
    Tokens run;
    for (const ScoredToken& scored : executor_->collect()) {
      if (scored.token != kRejected) run.push_back(scored.token);
    }
    length_ += static_cast<int>(run.size());
    return run;
  }

  Token draft(int index) const { return drafts_.at(1 + index); }
  Executor& executor() { return *executor_; }

 private:
  std::unique_ptr<Executor> executor_;
  std::vector<uint32_t> mask_;
  Tokens drafts_;
  int length_ = 0;
};

const Json& expected_drafts() {
  static const Json file = read_json("tests/data/expected/drafts.json");
  return file;
}

// The checkpoint that made_up of the tool describes, with a JSON merge patch applied to its config.
class MadeUpDflash : public ScratchFolder {
 public:
  explicit MadeUpDflash(const Json& described, std::string_view patch = "{}") {
    constexpr int kPrime = 65521;
    RawTensors tensors;
    for (const Json& entry : described.at("tensors")) {
      const auto shape = entry[1].get<TensorShape>();
      std::vector<float> values(shape.front() * (shape.size() == 1 ? 1 : shape.back()));
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        const int64_t line = (i * 40503 + std::ssize(tensors) * 977) % 1000003;
        const float uniform = static_cast<float>(line * line % kPrime) / kPrime - 0.5F;
        values[i] = shape.size() == 1 ? 1 + uniform : uniform / 4;
      }
      tensors[entry[0].get<std::string>()] = f32_tensor(shape, values);
    }
    write("model.safetensors", safetensors_file(tensors));
    Json config = described.at("config");
    config.merge_patch(parse_json(patch, "the patch"));
    write("config.json", to_text(config));
  }
};

using Param = std::tuple<BackendKind, std::string>;

std::string case_name(const ::testing::TestParamInfo<Param>& info) {
  std::string name = format("{}_{}", std::get<0>(info.param).name, std::get<1>(info.param));
  std::ranges::replace(name, '-', '_');
  return name;
}

using DraftLogits = OnBackend<Param>;

TEST_P(DraftLogits, AreThoseOfPyTorch) {
  const Json& expected = expected_drafts().at(std::get<std::string>(GetParam()));
  const auto name = expected.at("checkpoint").get<std::string>();
  std::optional<MadeUpDflash> dflash;
  if (expected.contains("config")) dflash.emplace(expected);
  Program program = load_model(bundled_checkpoint(name), LoadFormat::safetensors, {},
                               {.mtp = true, .dflash = dflash ? dflash->path() : "", .exact = true})
                        .program;
  const auto& head = std::get<op::Head>(program.drafter.value().pass.back().kind);
  program.values[head.input.value.id].kept = true;
  const auto text = read_json("tests/data/expected/" + name + ".json").at("tokens").get<Tokens>();
  const double limit = kind().name == kReference.name ? 5e-4 : 0.25;

  // Two experts nearly tie for one token of the text. A CPU's bf16 products pick the other, and later drafts amplify
  // it.
  Decoder decoder(backend(), program,
                  kind().device == Device::cpu ? precision({{Role::batched_product, DType::f32}}) : precision());
  reference::Weights weights;
  double largest = 0;
  for (size_t i = 0; i < expected.at("logits").size(); ++i) {
    const int position = expected_drafts().at("positions")[i];
    for (int draft = 0; draft < kDrafts; ++draft) {
      SCOPED_TRACE(format("draft {} after position {}", draft, position));
      decoder.start({text.begin(), text.begin() + position});
      decoder.verify(text[position], dflash ? kDrafts : 1 + draft);
      // The last pass leaves what its Head read.
      const std::vector<float> rows = decoder.executor().read(head.input.value);
      const size_t width = head.weight.cols;
      const auto logits = weights.multiply(
          head.weight,
          reference::normalise(std::span(rows).subspan(dflash ? (1 + draft) * width : 0, width), head.input.norm));
      const auto likeliest = expected.at("logits")[i][draft].get<std::vector<std::pair<Token, double>>>();
      for (const auto& [token, logit] : likeliest) largest = std::max(largest, std::abs(logits[token] - logit));
      if (decoder.draft(draft) == likeliest[0].first) continue;
      EXPECT_LE(likeliest[0].second - likeliest[1].second, limit);
      break;
    }
  }
  std::cout << format("largest distance {:.6f}, limit {:.6f}\n", largest, limit);
  EXPECT_LE(largest, limit);
}

INSTANTIATE_TEST_SUITE_P(, DraftLogits,
                         ::testing::Combine(::testing::Values(kReference, kCpu),
                                            ::testing::Values("mtp", "dflash", "sliding_dflash")),
                         case_name);

class Acceptance : public OnBackend<Param> {
 protected:
  void SetUp() override {
    OnBackend::SetUp();
    folder_ = find_checkpoint(name()).value_or("");
    if (folder_.empty()) GTEST_SKIP() << name() << " is not in ../shared/checkpoints";
  }

  static const std::string& name() { return std::get<std::string>(GetParam()); }
  Model load() const { return load_model(folder_, LoadFormat::safetensors, {}, {.mtp = true}); }

  // Against vLLM 0.36 on an H100, with three drafts, over the cases of reference.json.
  void expect_acceptance_within(double points, const Model& model) const {
    constexpr int kMaxTokens = 64;
    const double vllm = name().ends_with("nvfp4") ? 60 : name().ends_with("dense") ? 58 : 64;
    Decoder decoder(backend(), model.program, precision());
    double accepted = 0;
    int drafts = 0;
    const Json file = read_json(folder_ / "reference.json");
    for (const Json& expected : file.at("cases")) {
      Tokens reply{decoder.start(expected["prompt_ids"].get<Tokens>())};
      while (reply.size() < kMaxTokens && std::ranges::find_first_of(reply, model.eos_tokens) == reply.end()) {
        const Tokens run = decoder.verify(reply.back(), kDrafts);
        reply.insert(reply.end(), run.begin(), run.end());
        accepted += static_cast<double>(run.size()) - 1;
        drafts += kDrafts;
      }
      const auto tokens = expected["output_ids"].get<Tokens>();
      const size_t same = std::ranges::mismatch(tokens, reply).in1 - tokens.begin();
      if (same < tokens.size()) {
        EXPECT_LE(expected["margin"][same].get<double>(), 0.08) << expected["name"];
      }
    }

    const double percent = 100 * accepted / drafts;
    std::cout << format("{:.1f}% of {} drafts accepted, vLLM {}%\n", percent, drafts, vllm);
    EXPECT_GE(percent, vllm - points);
  }

 private:
  std::filesystem::path folder_;
};

TEST_P(Acceptance, IsWithinThreePointsOfVllms) { expect_acceptance_within(3, load()); }

// As the drafter of a model of real size is served.
TEST_P(Acceptance, SurvivesFourBits) {
  Model model = load();
  nn::coarsen_drafter(model.program);
  expect_acceptance_within(6, model);
}

INSTANTIATE_TEST_SUITE_P(, Acceptance,
                         ::testing::Combine(::testing::Values(kCpu, kCuda),
                                            ::testing::Values("qwen3_5-dense", "qwen3_5-dense-nvfp4", "qwen3_5-moe",
                                                              "qwen3_5-moe-fp8", "qwen3_5-moe-nvfp4")),
                         case_name);

TEST(Mtp, ALargeModelsDrafterHasFourBitsAndAShortHead) {
  const Program program = load_model(published_config("Qwen3.6-27B-FP8"), LoadFormat::dummy, {}, {.mtp = true}).program;
  const Drafter& drafter = program.drafter.value();
  for (const Op& op : drafter.pass) {
    if (std::holds_alternative<op::Join>(op.kind)) continue;
    for (const Matrix* matrix : matrices_of(op)) EXPECT_EQ(matrix->format, WeightFormat::nvfp4) << matrix->name;
  }
  constexpr Token kFirstAdded = 248044;
  const int rows = std::get<op::Head>(drafter.pass.back().kind).weight.rows;
  EXPECT_LT(rows, 133000);
  EXPECT_EQ(drafter.token_of(131071), 131071);
  EXPECT_LE(drafter.token_of(131072), kFirstAdded);
  EXPECT_EQ(drafter.token_of(rows - 1), program.vocab_size() - 1);
}

TEST(Mtp, IsLeftOutUnlessAskedForAndPresent) {
  EXPECT_FALSE(load_model(bundled_checkpoint("qwen3_5-moe-nvfp4"), LoadFormat::safetensors).program.drafter);
  EXPECT_FALSE(
      load_model(bundled_checkpoint("qwen3-nvfp4a16"), LoadFormat::safetensors, {}, {.mtp = true}).program.drafter);
}

TEST(Dflash, RefusesADrafterOfAnotherModel) {
  const std::vector<std::pair<std::string, std::string>> patches{
      {R"({"hidden_size": 512})", "hidden_size is 512"},
      {R"({"num_target_layers": 36})", "the model has 3 layers"},
      {R"({"dflash_config": {"target_layer_ids": [0, 3]}})", "target_layer_ids"},
      {R"({"dflash_config": {"mask_token_id": 151669}})", "no such token"},
      {R"({"dflash_config": {"conv_kernel_size": 2}})", "conv_kernel_size"},
      {R"({"dflash_config": null})", "dflash_config"},
      {R"({"block_size": 1})", "block_size"},
      {R"({"num_hidden_layers": 1})", "no part of the model uses"}};
  for (const auto& [patch, message] : patches) {
    const MadeUpDflash drafter(expected_drafts().at("dflash"), patch);
    const auto load = [&] {
      load_model(bundled_checkpoint("qwen3-nvfp4a16"), LoadFormat::safetensors, {}, {.dflash = drafter.path()});
    };
    EXPECT_THAT(load, fails_with(message)) << patch;
  }
}

}  // namespace
}  // namespace sluice::test
