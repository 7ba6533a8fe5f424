#pragma once

#include <span>
#include <vector>

#include "checkpoint/weights.h"
#include "diffusion/runner.h"
#include "nn/linear.h"

namespace sluice::diffusion {

// Where one step stands on the two schedules.
struct Times {
  float video = 0, audio = 0;
};

// Keyframes are held at this time, with a trace of noise, as in training.
constexpr float kKeyframeTime = 0.999F;

// The shifts, scales and gates of the transformer's norms (AdaLN). They depend only on the time and a row's type, so
// those of all steps are computed ahead, and their weights, two fifths of the model, have left the device by the first.
class Modulation {
 public:
  enum class Branch : uint8_t { attention, feed_forward };

  Modulation() = default;
  Modulation(const Weights& root, const Config& config);

  // Where the values lie in Step::conditions.
  op::Norm::Modulation before(int layer, Branch branch) const { return shift_and_scale(first_column(layer, branch)); }
  op::Norm::Modulation gate(int layer, Branch branch) const { return {first_column(layer, branch) + 2 * width_}; }
  op::Norm::Modulation at_end() const { return shift_and_scale(first_column(layers(), Branch::attention)); }
  int columns() const { return at_end().scale + width_; }

  // Step::conditions for each.
  std::vector<std::vector<float>> for_steps(const Runner& runner, std::span<const Times> steps) const;

 private:
  using Projection = op::Linear::Output;

  int layers() const { return static_cast<int>(projections_.size()) - 1; }
  int first_column(int layer, Branch branch) const { return (2 * layer + static_cast<int>(branch)) * 3 * width_; }
  op::Norm::Modulation shift_and_scale(int first) const { return {first + width_, first}; }

  std::vector<float> embed(const Runner& runner, std::span<const float> times) const;

  int width_ = 0;
  std::vector<Projection> embedder_;  // two layers, after the time's sinusoids
  std::vector<float> curve_;          // in a pruned checkpoint, in their place: embeddings at evenly spaced times
  // Of each block, for each modality in turn, and then of the last norm, for all alike.
  std::vector<Projection> projections_;
};

}  // namespace sluice::diffusion
