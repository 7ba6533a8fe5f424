// `video`: one clip, from a prompt to a file.

#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <random>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/video_model.h"
#include "diffusion/mp4.h"
#include "server/videos/order.h"
#include "text/utf8.h"

namespace sluice::cli {
namespace {

namespace fs = std::filesystem;

// One line that is redrawn on a terminal, and elsewhere a line of the log for each percent.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (on_terminal_) std::fputs("\r\x1b[K", stderr);
  }

  void show(const diffusion::Progress& progress) {
    constexpr int kWidth = 30;
    const int percent = static_cast<int>(100 * progress.fraction);
    std::string text = sluice::format("{}%, {} {}/{}", percent, progress.stage, progress.done, progress.total);
    if (progress.seconds_left) {
      const int64_t seconds = std::llround(*progress.seconds_left);
      text += sluice::format(", {}:{:02} left", seconds / 60, seconds % 60);
    }
    if (on_terminal_) {
      const std::string bar(percent * kWidth / 100, '=');
      std::fputs(sluice::format("\r[{:<{}}] {}\x1b[K", bar, kWidth, text).c_str(), stderr);
    } else if (std::exchange(logged_, percent) != percent) {
      log::info("{}", text);
    }
  }

 private:
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  int logged_ = -1;
};

// Where the file goes, past any links. What would stop it from being written is reported now, not after the work.
fs::path check_destination(const fs::path& output) {
  if (lower_case(output.extension().string()) != ".mp4") fail("--output must end in .mp4, unlike {}", output.string());
  fs::path path = fs::weakly_canonical(fs::absolute(output));
  if (fs::exists(path) && !fs::is_regular_file(path)) fail("cannot write {}: it is not a plain file", output.string());
  if (access((path.parent_path() / ".").c_str(), W_OK) != 0 || (fs::exists(path) && access(path.c_str(), W_OK) != 0))
    fail("cannot write {}: {}", output.string(), std::strerror(errno));
  return path;
}

// An older file stays until the new one is whole. Signals are too late now, and would only leave the draft behind.
void save(std::string_view bytes, const fs::path& path) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGXFSZ}) std::signal(signal, SIG_IGN);
  const fs::path draft = path.parent_path() / sluice::format(".sluice-{:x}.part", std::random_device()());
  FILE* file = std::fopen(draft.c_str(), "wbx");
  if (file == nullptr) fail("cannot write {}: {}", path.string(), std::strerror(errno));
  const bool whole = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() && std::fflush(file) == 0 &&
                     fsync(fileno(file)) == 0;
  if (std::fclose(file) == 0 && whole && std::rename(draft.c_str(), path.c_str()) == 0) return;
  const int error = errno;
  std::remove(draft.c_str());
  fail("cannot write {}: {}", path.string(), std::strerror(error));
}

std::optional<image::File> read_frame(const char* flag, const fs::path& path) {
  if (path.empty()) return std::nullopt;
  const MappedFile file(path);
  return {{flag, std::string(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size())}};
}

diffusion::Request request_of(const Video& command) {
  if (utf8::valid_prefix(command.prompt) < command.prompt.size())
    fail("the prompt is not UTF-8; check the terminal's encoding");
  server::videos::Order order{.request = {.prompt = command.prompt,
                                          .seconds = command.seconds,
                                          .frames = command.frames,
                                          .steps = command.steps,
                                          .video_shift = command.video_shift,
                                          .audio_shift = command.audio_shift,
                                          .seed = command.seed.value_or(std::random_device()())},
                              .first_frame = read_frame("--first-frame", command.first_frame),
                              .last_frame = read_frame("--last-frame", command.last_frame)};
  if (!command.size.empty()) order.set_size("--size", command.size);
  if (!command.aspect_ratio.empty()) order.set_aspect_ratio("--aspect-ratio", command.aspect_ratio);
  return order.decoded();
}

std::string generate(const diffusion::Pipeline& pipeline, const diffusion::Request& request) {
  const diffusion::Clip clip = pipeline.check(request);
  log::info("Making {} frames of {}x{} ({:.2f} s) in {} steps, with --seed {}", clip.frames, clip.width, clip.height,
            clip.seconds(), clip.steps, request.seed);
  ProgressLine line;
  return diffusion::generate_mp4(pipeline, request, [&](const diffusion::Progress& now) { line.show(now); }, {});
}

}  // namespace

// No file is touched before the end, so Ctrl-C needs no handler.
void run(const Video& command) {
  const fs::path destination = check_destination(command.output);
  const diffusion::Request request = request_of(command);
  diffusion::require_ffmpeg();
  const VideoModel model(command.model, &request);
  const std::string mp4 = generate(model.pipeline(), request);
  save(mp4, destination);
  log::info("Wrote {} ({})", command.output, human_bytes(std::ssize(mp4)));
}

}  // namespace sluice::cli
