#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

#include "image/bitmap.h"
#include "runtime/backend.h"

// Video with sound from a diffusion model. This is all that the command line and the server see of it.
namespace sluice::diffusion {

// What is left out gets the checkpoint's default. A BadRequest names its field as vLLM-Omni's /v1/videos does: prompt,
// size, aspect_ratio, seconds, num_frames, fps, num_inference_steps, flow_shift, audio_flow_shift, input_reference or
// last_frame.
struct Request {
  std::string prompt;
  std::optional<image::Bitmap> first_frame, last_frame;  // of any size
  std::optional<int> width, height;                      // both or neither
  std::optional<double> aspect_ratio;                    // width / height, unless there is a size or a keyframe
  std::optional<double> seconds;                         // this or `frames`, rounded up to a length that it can make
  std::optional<int> frames;
  std::optional<int> fps;
  std::optional<int> steps;
  std::optional<double> video_shift, audio_shift;  // of the noise schedules
  uint64_t seed = 0;
};

// What a request will give.
struct Clip {
  static constexpr int kChannels = 2;

  int width = 0, height = 0;
  int frames = 0, fps = 0;
  int sample_rate = 0;
  int steps = 0;  // as diffusers counts them, with both ends: the transformer runs once less

  double seconds() const { return static_cast<double>(frames) / fps; }
  int64_t samples() const { return int64_t{frames} * sample_rate / fps; }  // of each channel
};

// Gets all the sound, and then the frames in order. What it throws ends the job.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual void sound(std::span<const float> samples) = 0;  // [Clip::samples(), left and right], from -1 to 1
  virtual void frame(const image::Bitmap& frame) = 0;
};

struct Progress {
  std::string_view stage;  // "encoding", "denoising" or "decoding"
  int done = 0, total = 0;
  double fraction = 0;                 // of the whole job, roughly; it never falls
  std::optional<double> seconds_left;  // known once a step has been timed
};

class Cancelled : public Error {
 public:
  Cancelled() : Error("the video was cancelled") {}
};

// It holds no memory of the device between jobs, since a job loads each part in turn.
class Pipeline {
 public:
  virtual ~Pipeline() = default;

  // Throws BadRequest if the checkpoint or the device cannot do it. Quick, and safe beside a running job.
  virtual Clip check(const Request& request) const = 0;

  // One job at a time. It reports on the caller's thread, and throws Cancelled soon after `stop` is requested.
  virtual void generate(const Request& request, Sink& sink, const std::function<void(const Progress&)>& report,
                        const std::stop_token& stop) const = 0;
};

struct PipelineOptions {
  bool dummy = false;
  std::string quantization;  // the value of --quantization, or empty
  // A folder, a safetensors file or a GGUF file in place of the checkpoint's own part, or empty.
  std::filesystem::path transformer, text_encoder;
};

// The folders that a checkpoint needs. A release has others, as large, for tasks that Sluice does not do.
constexpr std::array<std::string_view, 8> kParts{"text_encoder", "tokenizer",       "processor", "transformer",
                                                 "scheduler",    "audio_scheduler", "vae",       "audio_vae"};

// Whether it is in diffusers' layout, with a modular_model_index.json or a model_index.json.
bool is_pipeline(const std::filesystem::path& folder);

// Weights are mapped and checked against the configs, but not read. `backend` must outlive the result.
std::unique_ptr<Pipeline> open_pipeline(const std::filesystem::path& folder, const Backend& backend,
                                        const Precision& precision, const PipelineOptions& options = {});

}  // namespace sluice::diffusion
