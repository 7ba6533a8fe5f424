#pragma once

#include <vector>

#include "diffusion/latents.h"
#include "diffusion/modulation.h"
#include "diffusion/release.h"
#include "diffusion/schedule.h"

namespace sluice::diffusion {

// A request with nothing left open.
struct Job {
  Clip clip;
  Extent extent;
  std::vector<Anchor> anchors;
  Schedule video, audio;

  std::vector<Times> times() const;
};

// The clips that a checkpoint can make, and its defaults.
class Repertoire {
 public:
  // Throws Error if the autoencoders do not suit the transformer's `patch`.
  Repertoire(const Release& release, const Patch& patch);

  const Config& video_config() const { return video_config_; }
  const Config& audio_config() const { return audio_config_; }

  // Throws BadRequest for any other. It does not look at the prompt.
  Job resolve(const Request& request) const;

 private:
  struct Canvas {
    int width = 0, height = 0;
  };

  Canvas canvas_for(const Request& request) const;
  Canvas usual_canvas(double aspect) const;
  int frames_for(const Request& request) const;

  Config video_config_, audio_config_;
  vae::VideoShape video_;
  vae::AudioShape audio_;
  int row_side_;  // in pixels
  int short_edge_, most_pixels_;
  double video_shift_, audio_shift_;
};

// The request's keyframes at the clip's size. The first is stretched to it, and a second covers it and is cropped.
std::vector<image::Bitmap> keyframes_of(const Request& request, const Clip& clip);

}  // namespace sluice::diffusion
