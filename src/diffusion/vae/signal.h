#pragma once

#include "nn/tensor.h"

// Records the ops of convolutional networks.
namespace sluice::diffusion::vae {

// A tensor whose rows hold whole lines of [columns, channels].
struct Signal : nn::Tensor {
  int channels = 0;
  int columns = 1;
};

// Starts a program whose features are the signal.
Signal signal_of_features(Program& program, int width, int channels, int columns = 1);

// `filter` has its taps, weights, bias and residual.
Signal convolve(const Weights& module, const Signal& x, op::Convolution filter);

// An op that keeps the shape of its input.
template <typename Kind>
Signal apply(const Weights& module, Signal x, Kind kind) {
  kind.input = x.value;
  kind.output = x.value = x.program->add_value(x.width(), Role::signal);
  x.program->ops.push_back({module.path(), std::move(kind)});
  return x;
}

}  // namespace sluice::diffusion::vae
