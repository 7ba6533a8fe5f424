#include "diffusion/repertoire.h"

#include <algorithm>
#include <cmath>

#include "image/resize.h"

namespace sluice::diffusion {
namespace {

constexpr int kFps = 24, kAudioLatentsPerSecond = 40;
constexpr int kLeastSeconds = 4, kUsualSeconds = 5, kMostSeconds = 15;  // as the model card gives them
constexpr double kUsualAspect = 16.0 / 9, kMostAspect = 4;
constexpr int kUsualSteps = 50, kMostSteps = 200;
constexpr double kMostShift = 100;

void check_aspect(const std::string& field, double width, double height) {
  if (!(width > 0 && height > 0 && width <= kMostAspect * height && height <= kMostAspect * width)) {
    reject(field, "{} has the shape {:g}:{:g}, but MiniMax-H3 takes shapes from 1:4 to 4:1", field, width, height);
  }
}

double shift_of(const Release& release, std::string_view scheduler) {
  const Config config = release.config(scheduler, "MiniMaxH3Scheduler");
  config.forbid("stochastic_sampling");
  return config.positive("shift", 12);
}

Schedule schedule_of(const std::string& field, int levels, double shift) {
  if (!(shift >= 1 / kMostShift && shift <= kMostShift)) {
    reject(field, "{} is {:g}, but must be from {:g} to {:g}", field, shift, 1 / kMostShift, kMostShift);
  }
  return {levels, shift};
}

image::Bitmap cover(const image::Bitmap& source, int width, int height) {
  const double scale = std::max(1.0 * width / source.width, 1.0 * height / source.height);
  const auto scaled = [&](int length, int least) {
    return std::max(static_cast<int>(std::nearbyint(length * scale)), least);
  };
  const image::Bitmap large =
      image::resize(source, scaled(source.width, width), scaled(source.height, height), image::Kernel::lanczos);
  image::Bitmap middle{width, height};
  for (int y = 0; y < height; ++y) {
    std::copy_n(large.at((large.width - width) / 2, (large.height - height) / 2 + y), width * image::kChannels,
                middle.at(0, y));
  }
  return middle;
}

}  // namespace

std::vector<Times> Job::times() const {
  std::vector<Times> all(video.steps());
  for (int step = 0; step < video.steps(); ++step) all[step] = {video.time(step), audio.time(step)};
  return all;
}

Repertoire::Repertoire(const Release& release, const Patch& patch)
    : video_config_(release.config("vae", "AutoencoderKLMiniMaxH3")),
      audio_config_(release.config("audio_vae", "AutoencoderKLMiniMaxH3Audio")),
      video_(video_config_),
      audio_(audio_config_),
      row_side_(video_.side * patch.side),
      short_edge_(release.index().count("canvas_short_edge", 768)),
      most_pixels_(release.index().size("canvas_max_pixels", 768 * 1344)),
      video_shift_(shift_of(release, "scheduler")),
      audio_shift_(shift_of(release, "audio_scheduler")) {
  if (video_.channels != patch.channels)
    video_config_.refuse("latent_channels", "the transformer takes another number");
  if (audio_.channels != patch.audio_channels) {
    audio_config_.refuse("latent_channels", "the transformer takes another number");
  }
  if (audio_.sample_rate != int64_t{kAudioLatentsPerSecond} * audio_.hop) {
    audio_config_.refuse("sampling_rate", "a second must have 40 latents");
  }
}

Repertoire::Canvas Repertoire::usual_canvas(double aspect) const {
  const double width = short_edge_ * std::max(aspect, 1.0), height = short_edge_ / std::min(aspect, 1.0);
  const double scale = std::min(std::sqrt(most_pixels_ / (width * height)), 1.0);
  const auto rounded = [&](double length) {
    return std::max(static_cast<int>(std::nearbyint(length * scale / row_side_)), 1) * row_side_;
  };
  return {rounded(width), rounded(height)};
}

Repertoire::Canvas Repertoire::canvas_for(const Request& request) const {
  if (request.first_frame) check_aspect("input_reference", request.first_frame->width, request.first_frame->height);
  if (request.last_frame) check_aspect("last_frame", request.last_frame->width, request.last_frame->height);
  if (request.aspect_ratio) check_aspect("aspect_ratio", *request.aspect_ratio, 1);
  if (request.width.has_value() != request.height.has_value()) reject("size", "give both width and height, or neither");
  if (!request.width) {
    const std::optional<image::Bitmap>& keyframe = request.first_frame ? request.first_frame : request.last_frame;
    return usual_canvas(keyframe ? 1.0 * keyframe->width / keyframe->height
                                 : request.aspect_ratio.value_or(kUsualAspect));
  }
  const int width = *request.width, height = *request.height;
  check_aspect("size", width, height);
  // A usual canvas may exceed the area by the rounding of its sides.
  if ((width - row_side_ / 2.0) * (height - row_side_ / 2.0) > most_pixels_) {
    const Canvas usual = usual_canvas(1.0 * width / height);
    reject("size", "the size {}x{} is more than the {} pixels that this checkpoint makes; try {}x{}", width, height,
           most_pixels_, usual.width, usual.height);
  }
  if (width % row_side_ != 0 || height % row_side_ != 0) {
    reject("size", "the size {}x{} must be in multiples of {}; try {}x{}", width, height, row_side_,
           std::max(width / row_side_, 1) * row_side_, std::max(height / row_side_, 1) * row_side_);
  }
  return {width, height};
}

int Repertoire::frames_for(const Request& request) const {
  const auto aligned = [&](int frames) {
    return round_up(frames - video_.tail_frames, video_.chunk_frames) + video_.tail_frames;
  };
  if (request.fps.value_or(kFps) != kFps) reject("fps", "fps is {}, but MiniMax-H3 makes only {}", *request.fps, kFps);
  if (request.frames && request.seconds) reject("num_frames", "give the length in seconds or in frames, not both");
  const int least = kLeastSeconds * kFps, most = aligned(kMostSeconds * kFps);
  if (request.frames) {
    if (*request.frames >= least && *request.frames <= most) return aligned(*request.frames);
    reject("num_frames", "the length is {} frames, but MiniMax-H3 makes {} to {}", *request.frames, least, most);
  }
  const double seconds = request.seconds.value_or(kUsualSeconds);
  if (!(seconds >= kLeastSeconds && seconds <= kMostSeconds)) {
    reject("seconds", "the length is {:g} seconds, but MiniMax-H3 makes {} to {}", seconds, kLeastSeconds,
           kMostSeconds);
  }
  return aligned(static_cast<int>(std::lround(seconds * kFps)));
}

Job Repertoire::resolve(const Request& request) const {
  const auto [width, height] = canvas_for(request);
  const int frames = frames_for(request), steps = request.steps.value_or(kUsualSteps);
  if (steps < 2 || steps > kMostSteps) {
    reject("num_inference_steps", "the number of steps is {}, but must be from 2 to {}", steps, kMostSteps);
  }
  Job job{.clip = {width, height, frames, kFps, audio_.sample_rate, steps},
          .extent = {.frames = video_.latents_of(frames),
                     .height = height / row_side_,
                     .width = width / row_side_,
                     .audio_length = (frames * kAudioLatentsPerSecond + kFps / 2) / kFps},
          .video = schedule_of("flow_shift", steps, request.video_shift.value_or(video_shift_)),
          .audio = schedule_of("audio_flow_shift", steps, request.audio_shift.value_or(audio_shift_))};
  if (request.first_frame) job.anchors.push_back(Anchor::first);
  if (request.last_frame) job.anchors.push_back(Anchor::last);
  return job;
}

std::vector<image::Bitmap> keyframes_of(const Request& request, const Clip& clip) {
  std::vector<image::Bitmap> frames;
  for (const std::optional<image::Bitmap>* given : {&request.first_frame, &request.last_frame}) {
    if (!*given) continue;
    frames.push_back(frames.empty() ? image::resize(**given, clip.width, clip.height, image::Kernel::lanczos)
                                    : cover(**given, clip.width, clip.height));
  }
  return frames;
}

}  // namespace sluice::diffusion
