#include "diffusion/mp4.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include "base/env.h"
#include "base/error.h"
#include "base/file.h"

namespace sluice::diffusion {
namespace {

// FFmpeg's descriptors 0 to 3 are the frames, the result, its complaints and the sound. It gets the result by a path,
// since it must seek to put the index first, which lets a browser play the file while it loads. Players take untagged
// pictures of this size for BT.709, whereas FFmpeg would convert them by BT.601.
constexpr std::string_view kCommand =
    "ffmpeg -nostdin -loglevel error -y "
    "-f rawvideo -pixel_format rgb24 -video_size {}x{} -framerate {} -i pipe:0 "
    "-f f32le -ar {} -ac {} -i pipe:3 "
    "-vf scale=out_color_matrix=bt709,format=yuv420p -colorspace bt709 -color_primaries bt709 -color_trc bt709 "
    "-c:v libx264 -crf 18 -c:a aac -b:a 192k -movflags +faststart -f mp4 /proc/self/fd/1";

[[noreturn]] void fail_to_run(int error) {
  if (error == ENOENT) fail("video needs FFmpeg, and there is no ffmpeg on the PATH: apt install ffmpeg");
  fail("cannot run ffmpeg: {}", std::strerror(error));
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {
    if (number < 0) fail_to_run(errno);
  }
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  int number() const { return number_; }

 private:
  int number_;
};

class MemoryFile : public Descriptor {
 public:
  explicit MemoryFile(std::span<const std::byte> bytes = {}) : Descriptor(memfd_create("sluice", MFD_CLOEXEC)) {
    if (pwrite(number(), bytes.data(), bytes.size(), 0) != std::ssize(bytes)) fail_to_run(errno);
  }

  std::string read() const { return read_text(sluice::format("/proc/self/fd/{}", number())); }
};

// Starts `command` with these descriptors and no others. In a process group of its own it misses a terminal's Ctrl-C,
// on which it would end the file early.
pid_t spawn(const std::string& command, std::array<int, 4> descriptors) {
  std::vector<std::string> words;
  std::istringstream stream(command);
  for (std::string word; stream >> word;) words.push_back(word);
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int i = 0; i < std::ssize(descriptors); ++i) posix_spawn_file_actions_adddup2(&actions, descriptors[i], i);
  posix_spawn_file_actions_addclosefrom_np(&actions, descriptors.size());
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, arguments[0], &actions, &attributes, arguments.data(), whole_env());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail_to_run(error);
  return pid;
}

// FFmpeg runs from the sound's arrival until finish(), or until this goes.
class Mp4Writer final : public Sink {
 public:
  explicit Mp4Writer(const Clip& clip) : clip_(clip) {}
  ~Mp4Writer() override {
    if (ffmpeg_ == 0) return;
    kill(ffmpeg_, SIGKILL);
    reap();
  }

  void sound(std::span<const float> samples) override {
    if (frames_ || std::ssize(samples) != clip_.samples() * Clip::kChannels) fail("the sound does not fit the clip");
    const MemoryFile sound(std::as_bytes(samples));
    // Unlike a pipe, a socket can be written without a SIGPIPE when its reader has died.
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_to_run(errno);
    frames_.emplace(ends[0]);
    const Descriptor input(ends[1]);
    ffmpeg_ = spawn(sluice::format(kCommand, clip_.width, clip_.height, clip_.fps, clip_.sample_rate, Clip::kChannels),
                    {input.number(), result_.number(), complaints_.number(), sound.number()});
  }

  void frame(const image::Bitmap& frame) override {
    if (!frames_ || frame.width != clip_.width || frame.height != clip_.height) fail("a frame does not fit the clip");
    for (std::span rest(frame.bytes); !rest.empty();) {
      const ssize_t sent = TEMP_FAILURE_RETRY(send(frames_->number(), rest.data(), rest.size(), MSG_NOSIGNAL));
      if (sent < 0) fail_with(reap());
      rest = rest.subspan(sent);
    }
    ++written_;
  }

  std::string finish() {
    if (written_ != clip_.frames) fail("the model made {} frames of {}", written_, clip_.frames);
    if (const int status = reap(); status != 0) fail_with(status);
    return result_.read();
  }

 private:
  int reap() {
    frames_.reset();
    const pid_t pid = std::exchange(ffmpeg_, 0);
    int status = -1;
    TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    return status;
  }

  [[noreturn]] void fail_with(int status) const {
    if (WIFSIGNALED(status)) fail("ffmpeg was ended by signal {}", WTERMSIG(status));
    const std::string complaints = complaints_.read();
    fail("ffmpeg failed with status {}: {:.300}", WEXITSTATUS(status), complaints.substr(0, complaints.find('\n')));
  }

  Clip clip_;
  MemoryFile result_, complaints_;
  std::optional<Descriptor> frames_;
  pid_t ffmpeg_ = 0;
  int written_ = 0;
};

}  // namespace

void require_ffmpeg() {
  const Clip clip{.width = 16, .height = 16, .frames = 1, .fps = 24, .sample_rate = 32000};
  Mp4Writer writer(clip);
  writer.sound(std::vector<float>(clip.samples() * Clip::kChannels));
  writer.frame({clip.width, clip.height});
  writer.finish();
}

std::string generate_mp4(const Pipeline& pipeline, const Request& request,
                         const std::function<void(const Progress&)>& report, const std::stop_token& stop) {
  Mp4Writer writer(pipeline.check(request));
  pipeline.generate(request, writer, report, stop);
  return writer.finish();
}

}  // namespace sluice::diffusion
