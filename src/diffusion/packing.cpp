#include "diffusion/packing.h"

#include <cmath>

namespace sluice::diffusion {
namespace {

// Time counts rows of the prompt, and then latents of audio, of which there are 40 in a second of 24 frames.
constexpr double kFrameTime = 40.0 / 24;

// Where a latent frame starts. Each five of them stand for 1, 4, 4, 4 and 4 frames.
double start_of(int latent) {
  const int frames = 4 * latent - 3 * ceil_div(latent, 5);
  return kFrameTime * frames;
}

// Along one side, on a canvas that is centred on a square of 32 by 32 and has its area.
float place(int index, int side, const Extent& extent) {
  constexpr double kSquare = 32;
  return static_cast<float>(kSquare * (0.5 + (index - side / 2.0) / std::sqrt(extent.frame_rows())));
}

}  // namespace

Packing::Packing(std::span<const RowType> prompt, std::span<const Anchor> keyframes, const Extent& extent) {
  const auto add = [&](RowType type, double time, float y, float x) {
    types.push_back(type);
    coordinates.push_back({static_cast<float>(time), y, x});
  };
  const auto add_frame = [&](RowType type, double time) {
    for (int y = 0; y < extent.height; ++y) {
      for (int x = 0; x < extent.width; ++x) {
        add(type, time, place(y, extent.height, extent), place(x, extent.width, extent));
      }
    }
  };
  for (const RowType type : prompt) add(type, rows(), 0, 0);
  const double start = first_keyframe = rows();
  for (const Anchor anchor : keyframes) {
    add_frame(RowType::keyframe, anchor == Anchor::first ? start : start + start_of(extent.frames) - kFrameTime);
  }
  first_audio = rows();
  for (const int edge : {0, extent.width - 1}) {
    for (int i = 0; i < extent.audio_length; ++i) add(RowType::audio, start + i, 0, place(edge, extent.width, extent));
  }
  first_video = rows();
  for (int frame = 0; frame < extent.frames; ++frame) add_frame(RowType::video, start + start_of(frame));
}

}  // namespace sluice::diffusion
