#include "diffusion/pipeline.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "diffusion/repertoire.h"
#include "diffusion/transformer.h"
#include "runtime/traffic.h"
#include "support/backends.h"
#include "support/checkpoints.h"

namespace sluice::diffusion {
namespace {

using ::testing::HasSubstr;

struct Recording final : Sink {
  std::vector<float> samples;
  std::vector<image::Bitmap> frames;

  void sound(std::span<const float> all) override {
    EXPECT_TRUE(frames.empty());
    samples.assign(all.begin(), all.end());
  }
  void frame(const image::Bitmap& frame) override { frames.push_back(frame); }
};

const Request kSmallest{.prompt = "Rain.", .width = 32, .height = 32, .seconds = 4, .steps = 3};

class MiniMaxJob : public test::OnBackend<> {
 protected:
  std::unique_ptr<Pipeline> open(const std::string& quantization = {}) const {
    return open_pipeline(test::bundled_checkpoint("minimax-h3"), backend(), precision(), {true, quantization});
  }
};

TEST_P(MiniMaxJob, GivesWhatItPromisesAndTheSameForOneSeed) {
  const auto pipeline = open();
  Request request = kSmallest;
  request.last_frame = image::Bitmap{50, 40};
  std::vector<Progress> reports;
  Recording first, again, other;
  pipeline->generate(request, first, [&](const Progress& progress) { reports.push_back(progress); }, {});
  pipeline->generate(request, again, {}, {});
  request.seed = 1;
  pipeline->generate(request, other, {}, {});

  const Clip clip = pipeline->check(request);
  ASSERT_EQ(std::ssize(first.frames), 107);
  EXPECT_EQ(clip.frames, 107);
  EXPECT_EQ(std::ssize(first.samples), 2 * clip.samples());
  EXPECT_TRUE(first.samples == again.samples && first.frames.back().bytes == again.frames.back().bytes);
  EXPECT_TRUE(first.samples != other.samples && first.frames.back().bytes != other.frames.back().bytes);
  EXPECT_TRUE(std::ranges::is_sorted(reports, {}, &Progress::fraction));
  EXPECT_EQ(reports.front().fraction, 0);
  EXPECT_EQ(reports.back().fraction, 1);
  EXPECT_EQ(reports.back().seconds_left, 0);
}

TEST_P(MiniMaxJob, StopsInEveryStage) {
  const auto pipeline = open("nvfp4");
  for (const std::string_view stage : {"encoding", "denoising", "decoding"}) {
    std::stop_source source;
    Recording recording;
    const auto report = [&](const Progress& progress) {
      EXPECT_FALSE(source.stop_requested());
      if (progress.stage == stage) source.request_stop();
    };
    EXPECT_THROW(pipeline->generate(kSmallest, recording, report, source.get_token()), Cancelled) << stage;
    EXPECT_TRUE(recording.frames.empty());
  }
}

INSTANTIATE_TEST_SUITE_P(, MiniMaxJob, ::testing::Values(test::kCpu, test::kCuda), test::backend_name);

// At the release's size, on an H100 that is only planned for.
class MiniMaxRelease : public ::testing::Test {
 protected:
  static std::filesystem::path folder() { return test::published_config("MiniMax-H3"); }

  static const Runner& runner() {
    static const auto backend = cuda::make_planning_backend();
    static const Runner runner{*backend, resolve_precision(Device::cuda, {})};
    return runner;
  }

  const Release release_{folder(), {.dummy = true}};
  const Repertoire repertoire_{release_, {2, 24, 32}};
};

TEST_F(MiniMaxRelease, HasTheUsualSizes) {
  const auto size = [&](const Request& request) {
    const Clip clip = repertoire_.resolve(request).clip;
    return std::tuple(clip.width, clip.height, clip.frames);
  };
  EXPECT_EQ(size({}), std::tuple(1344, 768, 124));
  EXPECT_EQ(size({.aspect_ratio = 1, .seconds = 10}), std::tuple(768, 768, 243));
  EXPECT_EQ(size({.aspect_ratio = 9 / 21.0, .seconds = 15}), std::tuple(672, 1536, 362));
  EXPECT_EQ(size({.last_frame = image::Bitmap{40, 30}, .frames = 125}), std::tuple(1024, 768, 141));
}

TEST_F(MiniMaxRelease, TakesEverySizeThatItChooses) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const double aspect = std::exp2(std::uniform_real_distribution(-2.0, 2.0)(random));
    const Clip clip = repertoire_.resolve({.aspect_ratio = aspect}).clip;
    ASSERT_NO_THROW(repertoire_.resolve({.width = clip.width, .height = clip.height})) << aspect;
  }
}

TEST_F(MiniMaxRelease, RefusesByName) {
  const auto pipeline =
      open_pipeline(test::bundled_checkpoint("minimax-h3"), runner().backend, runner().precision, {true});
  const auto refusal = [&](const Request& request) {
    try {
      repertoire_.resolve(request);
      pipeline->check(request);
    } catch (const BadRequest& error) {
      return error.field() + ": " + error.what();
    }
    return std::string("none");
  };
  const double nan = std::nan("");
  const std::vector<std::pair<Request, std::string>> cases{
      {{}, "prompt: the prompt is empty"},
      {{.prompt = std::string(9000, 'a')}, "prompt: the prompt has 9000 tokens"},
      {{.width = 768}, "size: give both"},
      {{.width = 1280, .height = 720}, "size: the size 1280x720 must be in multiples of 32; try 1280x704"},
      {{.width = 1920, .height = 1088}, "try 1344x768"},
      {{.width = INT32_MAX, .height = INT32_MAX}, "try 768x768"},
      {{.width = 0, .height = 0}, "size: size has the shape 0:0"},
      {{.width = 1024, .height = 32}, "from 1:4 to 4:1"},
      {{.aspect_ratio = nan}, "aspect_ratio: "},
      {{.first_frame = image::Bitmap{1, 900}}, "input_reference: "},
      {{.last_frame = image::Bitmap{900, 1}, .width = 64, .height = 64}, "last_frame: "},
      {{.seconds = 3.9}, "seconds: the length is 3.9 seconds, but MiniMax-H3 makes 4 to 15"},
      {{.seconds = nan}, "seconds: "},
      {{.frames = 363}, "num_frames: the length is 363 frames, but MiniMax-H3 makes 96 to 362"},
      {{.seconds = 5, .frames = 124}, "not both"},
      {{.fps = 30}, "fps: fps is 30"},
      {{.steps = 1}, "num_inference_steps: "},
      {{.video_shift = 0}, "flow_shift: "},
      {{.audio_shift = nan}, "audio_flow_shift: "}};
  for (const auto& [request, expected] : cases) EXPECT_THAT(refusal(request), HasSubstr(expected));
}

TEST_F(MiniMaxRelease, TheLongestClipFitsOneCard) {
  const Transformer transformer(release_);
  const Extent extent = repertoire_.resolve({.seconds = 15}).extent;
  const int rows = 8192 + 4 * extent.frame_rows() + extent.audio_rows() + extent.video_rows();
  EXPECT_LT(transformer.bytes(runner(), rows), int64_t{76} << 30);
  EXPECT_LT(transformer.bytes(runner(), 64), 40e9) << "AdaLN is no part of the blocks";
}

}  // namespace
}  // namespace sluice::diffusion
