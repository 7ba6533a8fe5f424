#include "diffusion/latents.h"

#include <algorithm>

#include "diffusion/modulation.h"

namespace sluice::diffusion {

template <typename Visit>
void Latents::for_each_element(int first_row, int frames, const Visit& visit) const {
  const int64_t side = patch_.side, width = extent_.width;
  for (int64_t index = 0; index < int64_t{frames} * extent_.frame_rows(); ++index) {
    const int64_t corner = (index / width * side * width + index % width) * side;
    float* element = row(first_row + index);
    for (int channel = 0; channel < patch_.channels; ++channel) {
      for (int64_t i = 0; i < side * side; ++i) visit(*element++, channel, corner + i / side * width * side + i % side);
    }
  }
}

// The noise is drawn in diffusers' order, and for video with the channels outermost.
Latents::Latents(const Patch& patch, const Extent& extent, std::span<const vae::VideoLatents> keyframes, Noise noise)
    : patch_(patch),
      extent_(extent),
      first_audio_(static_cast<int>(keyframes.size()) * extent.frame_rows()),
      first_video_(first_audio_ + extent.audio_rows()),
      values_(std::make_shared<std::vector<float>>(int64_t{first_video_ + extent.video_rows()} * patch.row_width())) {
  const int64_t area = int64_t{extent.frame_rows()} * patch.side * patch.side;
  for (int i = 0; i < std::ssize(keyframes); ++i) {
    const std::vector<float> trace = noise.draw(patch.channels * area);
    for_each_element(i * extent.frame_rows(), 1, [&](float& element, int channel, int64_t place) {
      element = kKeyframeTime * keyframes[i].values[place * patch.channels + channel] +
                (1 - kKeyframeTime) * trace[channel * area + place];
    });
  }
  const std::vector<float> video = noise.draw(patch.channels * area * extent.frames);
  for_each_element(first_video_, extent.frames, [&](float& element, int channel, int64_t place) {
    element = video[channel * area * extent.frames + place];
  });
  const std::vector<float> audio = noise.draw(int64_t{extent.audio_rows()} * patch.audio_channels);
  for (int64_t i = 0; i < extent.audio_rows(); ++i) {
    std::copy_n(&audio[i * patch.audio_channels], patch.audio_channels, row(first_audio_ + i) + patch.video_width());
  }
}

void Latents::advance(std::span<const float> velocities, float audio_stride, float video_stride) {
  for (int64_t i = 0; i < extent_.audio_rows() + extent_.video_rows(); ++i) {
    const bool is_audio = i < extent_.audio_rows();
    const int first = is_audio ? patch_.video_width() : 0, end = is_audio ? patch_.row_width() : patch_.video_width();
    const float stride = is_audio ? audio_stride : video_stride;
    float* sample = row(first_audio_ + i);
    for (int j = first; j < end; ++j) sample[j] += stride * velocities[i * patch_.row_width() + j];
  }
}

vae::VideoLatents Latents::video() const {
  vae::VideoLatents video{extent_.frames, extent_.height * patch_.side, extent_.width * patch_.side};
  video.values.resize(int64_t{extent_.video_rows()} * patch_.video_width());
  for_each_element(first_video_, extent_.frames, [&](float element, int channel, int64_t place) {
    video.values[place * patch_.channels + channel] = element;
  });
  return video;
}

std::vector<float> Latents::audio() const {
  std::vector<float> audio;
  for (int i = first_audio_; i < first_video_; ++i)
    audio.insert(audio.end(), row(i) + patch_.video_width(), row(i + 1));
  return audio;
}

}  // namespace sluice::diffusion
