// The MP4 writer and the jobs, with a pipeline that paints by rule and fails when told to.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <semaphore>

#include "base/file.h"
#include "base/json.h"
#include "diffusion/mp4.h"
#include "server/videos/router.h"
#include "support/failure.h"
#include "support/scratch_folder.h"

namespace sluice::server::videos {
namespace {

using diffusion::Clip;
using test::fails_with;

constexpr Clip kClip{.width = 64, .height = 32, .frames = 22, .fps = 24, .sample_rate = 32000};

std::array<uint8_t, 3> colour_of(int frame) { return {static_cast<uint8_t>(10 * frame), 200, 40}; }

// A tone on the left from half-way on, and silence on the right. The prompt names what goes wrong.
class Painter final : public diffusion::Pipeline {
 public:
  Clip check(const diffusion::Request&) const override { return kClip; }

  void generate(const diffusion::Request& request, diffusion::Sink& sink,
                const std::function<void(const diffusion::Progress&)>&, const std::stop_token& stop) const override {
    if (request.prompt == "endless") {
      std::binary_semaphore stopped(0);
      const std::stop_callback callback(stop, [&] { stopped.release(); });
      stopped.acquire();
      throw diffusion::Cancelled();
    }
    std::vector<float> sound(kClip.samples() * 2);
    for (int64_t i = kClip.samples() / 2; i < kClip.samples(); ++i) sound[2 * i] = 0.5F * std::sin(0.1F * i);
    if (request.prompt == "nan") std::ranges::fill(sound, std::numeric_limits<float>::quiet_NaN());
    sink.sound(sound);
    for (int index = request.prompt == "short" ? 1 : 0; index < kClip.frames; ++index) {
      if (request.prompt == "fault" && index == 9) fail("the canvas is on fire");
      if (request.prompt == "device") throw DeviceError("the device fell off the bus");
      image::Bitmap frame{kClip.width, kClip.height};
      for (size_t i = 0; i < frame.bytes.size(); ++i) frame.bytes[i] = colour_of(index)[i % 3];
      sink.frame(frame);
    }
  }
};

class MiniMaxVideos : public ::testing::Test {
 protected:
  void SetUp() override {
    if (std::system("command -v ffmpeg > /dev/null") != 0) GTEST_SKIP() << "FFmpeg is not installed";
  }

  std::string make(const std::string& prompt) const {
    return diffusion::generate_mp4(painter, {.prompt = prompt}, [](const diffusion::Progress&) {}, {});
  }

  static Video await_end(const Jobs& jobs, const std::string& id) {
    while (!jobs.find(id).value().ended()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return jobs.find(id).value();
  }

  Painter painter;
};

TEST_F(MiniMaxVideos, FramesAndSoundSurviveTheFile) {
  const test::ScratchFolder folder;
  const std::string mp4 = make("");
  EXPECT_LT(mp4.find("moov"), mp4.find("mdat"));
  const std::string file = folder.write("clip.mp4", mp4);
  const std::string command =
      sluice::format("ffmpeg -v error -i {0} -pix_fmt rgb24 -f rawvideo {0}.rgb -f f32le {0}.pcm", file);
  ASSERT_EQ(std::system(command.c_str()), 0);

  const MappedFile pixels(file + ".rgb"), pcm(file + ".pcm");
  constexpr size_t kFrameBytes = size_t{3} * kClip.width * kClip.height;
  ASSERT_EQ(pixels.bytes().size(), kClip.frames * kFrameBytes);
  for (int frame = 0; frame < kClip.frames; ++frame) {
    for (int channel = 0; channel < 3; ++channel)
      EXPECT_NEAR(static_cast<int>(pixels.bytes()[frame * kFrameBytes + channel]), colour_of(frame)[channel], 5);
  }
  std::vector<float> sound(pcm.bytes().size() / sizeof(float));
  std::memcpy(sound.data(), pcm.bytes().data(), pcm.bytes().size());
  ASSERT_GE(std::ssize(sound), 2 * kClip.samples());
  const auto onset = std::ranges::find_if(sound, [](float sample) { return std::abs(sample) > 0.25F; }) - sound.begin();
  EXPECT_EQ(onset % 2, 0) << "the tone is on the left";
  EXPECT_LE(std::abs(onset / 2 - kClip.samples() / 2), 64);
}

TEST_F(MiniMaxVideos, AFailureNamesItsCauseAndLeavesNoProcess) {
  EXPECT_THAT([&] { make("fault"); }, fails_with("on fire"));
  EXPECT_THAT([&] { make("short"); }, fails_with("21 frames of 22"));
  EXPECT_THAT([&] { make("nan"); }, fails_with("ffmpeg failed", "NaN"));
  EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1);
}

TEST_F(MiniMaxVideos, TheOldestResultsGoAtEitherLimit) {
  for (const auto& [limits, kept] : {std::pair(Limits{.kept = 2}, 2), std::pair(Limits{.kept_bytes = 1}, 1)}) {
    Jobs jobs(painter, limits);
    std::string last;
    for (int i = 0; i <= kept; ++i) last = jobs.add({}).value().id;
    await_end(jobs, last);
    ASSERT_EQ(std::ssize(jobs.list()), kept);
    EXPECT_EQ(jobs.list().back().id, last);
  }
}

TEST_F(MiniMaxVideos, CancellingMakesRoomAndClosingCancels) {
  Jobs jobs(painter, {.unfinished = 2});
  const Order endless{.request = {.prompt = "endless"}};
  const std::string first = jobs.add(endless).value().id, second = jobs.add({}).value().id;
  EXPECT_FALSE(jobs.add({}));
  EXPECT_TRUE(jobs.remove(first));
  EXPECT_TRUE(jobs.add(endless));
  EXPECT_TRUE(await_end(jobs, second).mp4);
  EXPECT_FALSE(jobs.find(first));
}

TEST_F(MiniMaxVideos, AFailedJobTellsWhyAndHasNoContent) {
  const ServerOptions options;
  const Access access(options, true);
  Router router(options, access, painter);
  const auto post = [&](const char* path, const http::Wake& wake) {
    return router.handle({.method = "POST", .path = path, .body = R"({"prompt": "fault"})"}, wake);
  };
  const std::string path = "/v1/videos/" + parse_json(post("/v1/videos", {}).body, "it").value("id", "");

  std::binary_semaphore woken(0);
  http::Response waited = post("/v1/videos/sync", [&] { woken.release(); });
  woken.acquire();
  ASSERT_TRUE(waited.source->pull(waited));
  EXPECT_EQ(waited.status, 500);
  EXPECT_THAT(waited.body, ::testing::HasSubstr("on fire"));

  const Json job = parse_json(router.screen({"GET", path}).value().body, "it");
  EXPECT_EQ(job["status"], "failed");
  EXPECT_EQ(job["error"]["message"], "the canvas is on fire");
  EXPECT_EQ(router.screen({"GET", path + "/content"}).value().status, 422);
  EXPECT_EQ(router.screen({"GET", "/health"}).value().status, 200);
}

TEST_F(MiniMaxVideos, AFailedDeviceFailsHealth) {
  const ServerOptions options;
  const Access access(options, true);
  Router router(options, access, painter);
  std::binary_semaphore woken(0);
  const http::Response waited = router.handle(
      {.method = "POST", .path = "/v1/videos/sync", .body = R"({"prompt": "device"})"}, [&] { woken.release(); });
  woken.acquire();
  EXPECT_EQ(router.screen({"GET", "/health"}).value().status, 503);
}

}  // namespace
}  // namespace sluice::server::videos
