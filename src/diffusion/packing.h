#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/step.h"

// The one sequence that the transformer sees: the prompt, the keyframes, the left channel, the right one, the video.
namespace sluice::diffusion {

// What a row is, and so which modulation it gets.
enum class RowType : uint8_t {
  text,
  video,  // or a keyframe's row in the prompt
  audio,
  keyframe,
};

constexpr int kRowTypes = 4;

enum class Anchor : uint8_t { first, last };

// The size of a clip in rows.
struct Extent {
  int frames = 0, height = 0, width = 0;
  int audio_length = 0;  // of one channel

  int frame_rows() const { return height * width; }
  int video_rows() const { return frames * frame_rows(); }
  int audio_rows() const { return 2 * audio_length; }
};

struct Packing {
  Packing(std::span<const RowType> prompt, std::span<const Anchor> keyframes, const Extent& extent);

  int rows() const { return static_cast<int>(types.size()); }

  int first_keyframe = 0, first_audio = 0, first_video = 0;  // rows
  std::vector<RowType> types;
  std::vector<std::array<float, 3>> coordinates;  // time, height and width
};

}  // namespace sluice::diffusion
