#pragma once

#include <functional>
#include <span>
#include <vector>

#include "diffusion/runner.h"
#include "image/bitmap.h"

// MiniMax-H3's autoencoders. Latents here are normalised, as the transformer knows them.
//
// A constructor records a program from its half of a checkpoint, skips the other half and calls Checkpoint::finish.
// Each run loads the program, and has freed the device when it returns or throws.
namespace sluice::diffusion::vae {

struct VideoLatents {
  int frames = 0, height = 0, width = 0;
  std::vector<float> values;  // [frames, height, width, channels]
};

// What the video autoencoder's config says of sizes. The comments give the release's.
struct VideoShape {
  explicit VideoShape(const Config& config);

  int channels = 0;       // of a latent: 24
  int side = 0;           // pixels along a latent's side: 16
  int depth = 0;          // frames in a latent: 4
  int chunk_frames = 0;   // 17
  int chunk_latents = 0;  // 5
  int tail_frames = 0;    // 5. A clip is one chunk or more, and then a tail.
  int tail_latents = 0;   // 2

  int frames_of(int latents) const { return (latents - tail_latents) / chunk_latents * chunk_frames + tail_frames; }
  int latents_of(int frames) const { return (frames - tail_frames) / chunk_frames * chunk_latents + tail_latents; }
};

// Converts between an autoencoder's own latents and normalised ones. Without statistics they are the same.
class LatentScale {
 public:
  LatentScale(const Config& config, int channels);

  float own(float normalised, size_t channel) const {
    return static_cast<float>(normalised * deviation_[channel] + mean_[channel]);
  }
  float normalised(float own, size_t channel) const {
    return static_cast<float>((own - mean_[channel]) / deviation_[channel]);
  }

 private:
  std::vector<double> mean_, deviation_;
};

struct Tile;

class VideoDecoder {
 public:
  VideoDecoder(Checkpoint& checkpoint, const Config& config);

  // Calls `emit` with each frame in order, and `report` after each tile. It holds two chunks of frames at most.
  void decode(const Runner& runner, const VideoLatents& latents, const std::function<void(const image::Bitmap&)>& emit,
              const std::function<void(int done, int total)>& report) const;

 private:
  Step step_of(const VideoLatents& latents, int first_frame, const Tile& tile) const;

  VideoShape shape_;
  LatentScale scale_;
  int registers_ = 0;
  Program program_;
  std::vector<float> gates_;  // its Step::conditions
};

// Encodes still frames of one width.
class FrameEncoder {
 public:
  FrameEncoder(Checkpoint& checkpoint, const Config& config, int width);

  // A sample of the frame's posterior, rounded to f16 before it is normalised, as in training. `noise` is standard
  // normal, and [channels, height, width] as torch draws it.
  VideoLatents encode(const Runner& runner, const image::Bitmap& frame, std::span<const float> noise) const;

 private:
  VideoShape shape_;
  LatentScale scale_;
  int width_ = 0;
  Program program_;
};

// What the audio autoencoder's config says of sizes.
struct AudioShape {
  explicit AudioShape(const Config& config);

  int channels = 0;     // of a latent: 32
  int hop = 0;          // samples in a latent: 800
  int sample_rate = 0;  // 32000
};

class AudioDecoder {
 public:
  AudioDecoder(Checkpoint& checkpoint, const Config& config);

  // From [left and right, length, channels] to [length * hop, left and right], between -1 and 1.
  std::vector<float> decode(const Runner& runner, std::span<const float> latents) const;

 private:
  AudioShape shape_;
  LatentScale scale_;
  Program program_;
};

}  // namespace sluice::diffusion::vae
