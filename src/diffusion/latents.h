#pragma once

#include <memory>
#include <span>
#include <vector>

#include "diffusion/noise.h"
#include "diffusion/packing.h"
#include "diffusion/vae/vae.h"

namespace sluice::diffusion {

// A row of features or of velocities: a square of video latents as [channel, y, x], and then one latent of audio.
struct Patch {
  int side = 0;
  int channels = 0;
  int audio_channels = 0;

  int video_width() const { return channels * side * side; }
  int row_width() const { return video_width() + audio_channels; }
};

// What is being denoised, as the features of the rows after the prompt.
class Latents {
 public:
  // Pure noise, and keyframes with a trace of it.
  Latents(const Patch& patch, const Extent& extent, std::span<const vae::VideoLatents> keyframes, Noise noise);

  std::shared_ptr<const float> rows() const { return {values_, values_->data()}; }

  // Moves the audio and the video by their strides times `velocities`, which has a row for each of theirs.
  void advance(std::span<const float> velocities, float audio_stride, float video_stride);

  vae::VideoLatents video() const;
  std::vector<float> audio() const;  // [left and right, length, channels]

 private:
  float* row(int64_t index) const { return values_->data() + index * patch_.row_width(); }

  // Calls visit(element, channel, place) on some frames from a row on. `place` counts latents as [frame, y, x].
  template <typename Visit>
  void for_each_element(int first_row, int frames, const Visit& visit) const;

  Patch patch_;
  Extent extent_;
  int first_audio_, first_video_;
  std::shared_ptr<std::vector<float>> values_;
};

}  // namespace sluice::diffusion
