#pragma once

#include <string_view>
#include <vector>

#include "diffusion/latents.h"
#include "diffusion/modulation.h"
#include "diffusion/release.h"

namespace sluice::diffusion {

// Gives the velocity of every row of audio and video, from full attention over the packed sequence.
class Transformer {
 public:
  // `overrides` changes its config.json, as Config describes.
  explicit Transformer(const Release& release, std::string_view overrides = {});

  const Config& config() const { return config_; }
  const Patch& patch() const { return patch_; }
  const Modulation& modulation() const { return modulation_; }
  int prompt_width() const { return refiner_.feature_width; }

  // The blocks, for a prompt of these rows from the text encoder. A prompt is the same at every step, so it is refined
  // once and becomes a table of the program.
  Program program_for(const Runner& runner, std::vector<float> prompt) const;

  // Its vectors are the velocities for Latents::advance. It reads `latents` as they are when it is submitted, and
  // still lacks its conditions.
  static Step step_for(const Packing& packing, const Latents& latents);

  int64_t bytes(const Runner& runner, int rows) const { return runner.bytes(blocks_, rows); }

 private:
  void record_refiner(const Weights& root);
  void record_blocks(const Weights& root);
  nn::Tensor record_inputs(const Weights& root);

  Config config_;
  Patch patch_;
  bool original_ = false;  // the weights have MiniMax's names and order, not diffusers'
  Modulation modulation_;
  Program refiner_, blocks_;
  size_t table_op_ = 0;
  std::vector<float> input_biases_;  // of video, then of audio
};

}  // namespace sluice::diffusion
