#include "backends/reference/signals.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sluice::reference {
namespace {

// What the output at (y, x) multiplies its weights by.
Row patch_at(const op::Convolution& op, const Row& input, int y, int x) {
  const int lines = static_cast<int>(input.size() / op.channels / op.columns);
  Row patch;
  for (int i = 0; i < op.down.count; ++i) {
    for (int j = 0; j < op.across.count; ++j) {
      const int line = op.down.source(y, i, lines), column = op.across.source(x, j, op.columns);
      const bool zero = line == Taps::kZero || column == Taps::kZero;
      const Row point =
          zero ? Row(op.channels) : columns(input, (line * op.columns + column) * op.channels, op.channels);
      patch.insert(patch.end(), point.begin(), point.end());
    }
  }
  return patch;
}

}  // namespace

Row filtered(const op::Convolution& op, const Row& input) {
  Row output;
  for (int y = 0; y < std::ssize(input) / op.channels / op.columns / op.down.stride; ++y) {
    for (int x = 0; x < op.columns / op.across.stride; ++x) {
      const Row patch = patch_at(op, input, y, x);
      for (int channel = 0; channel < op.outputs(); ++channel) {
        const double bias = op.bias.empty() ? 0 : op.bias[channel];
        const float* weights = &op.weights[channel * patch.size()];
        output.push_back(
            static_cast<float>(std::inner_product(patch.data(), patch.data() + patch.size(), weights, bias)));
      }
    }
  }
  return output;
}

Row filtered(const op::GroupNorm& op, const Row& input) {
  const size_t channels = op.scale.size();
  const auto group_of = [&](size_t i) { return i % channels / (channels / op.groups); };
  const double count = static_cast<double>(input.size()) / op.groups;
  std::vector<double> mean(op.groups), variance(op.groups);
  for (size_t i = 0; i < input.size(); ++i) mean[group_of(i)] += input[i] / count;
  for (size_t i = 0; i < input.size(); ++i) variance[group_of(i)] += std::pow(input[i] - mean[group_of(i)], 2) / count;
  Row output;
  for (size_t i = 0; i < input.size(); ++i) {
    const double standard = (input[i] - mean[group_of(i)]) / std::sqrt(variance[group_of(i)] + op.eps);
    const double x = standard * op.scale[i % channels] + op.bias[i % channels];
    output.push_back(static_cast<float>(x / (1 + std::exp(-x))));
  }
  return output;
}

Row filtered(const op::Snake& op, const Row& input) {
  constexpr int kTaps = op::Snake::kTaps, kLead = op::Snake::kLead;
  const int channels = static_cast<int>(op.gain.size()), length = static_cast<int>(input.size()) / channels;
  Row output(input.size());
  for (int channel = 0; channel < channels; ++channel) {
    std::vector<double> s;
    for (int n = 0; n < 2 * length; ++n) {
      double u = 0;
      for (int k = (n + kLead) % 2; k < kTaps; k += 2)
        u += op.up[k] * input[std::clamp((n + kLead - k) / 2, 0, length - 1) * channels + channel];
      s.push_back(u + op.gain[channel] * std::pow(std::sin(op.frequency[channel] * u), 2));
    }
    for (int t = 0; t < length; ++t) {
      double sum = 0;
      for (int k = 0; k < kTaps; ++k) sum += op.down[k] * s[std::clamp(2 * t + k - kLead, 0, 2 * length - 1)];
      output[t * channels + channel] = static_cast<float>(sum);
    }
  }
  return output;
}

}  // namespace sluice::reference
