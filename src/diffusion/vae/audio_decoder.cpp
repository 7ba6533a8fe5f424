// BigVGAN (Lee et al., arXiv 2206.04658). A row holds the samples of one latent, and the stereo channels run apart.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "diffusion/vae/shapes.h"
#include "diffusion/vae/signal.h"
#include "diffusion/vae/steps.h"
#include "diffusion/vae/vae.h"
#include "nn/linear.h"
#include "nn/norm.h"

namespace sluice::diffusion::vae {
namespace {

constexpr int kStereo = 2;
constexpr int kOuterTaps = 7;  // of the first and the last convolution
constexpr int kMostTaps = 64;

// [first, second, taps], of which each first index has its length stored apart (Salimans and Kingma, arXiv 1602.07868).
std::vector<float> normalised_weights(const Weights& module, int first, int second, int taps) {
  const std::vector<float> lengths = (module / "weight_g").vector({{first, 1, 1}, 0.3F, 0.6F});
  std::vector<float> weights = (module / "weight_v").vector({{first, second, taps}, -1, 1});
  for (int64_t i = 0; i < first; ++i) {
    const std::span part = std::span(weights).subspan(i * second * taps, int64_t{second} * taps);
    const double factor = lengths[i] / std::sqrt(std::inner_product(part.begin(), part.end(), part.begin(), 0.0));
    for (float& weight : part) weight = static_cast<float>(weight * factor);
  }
  return weights;
}

// Keeps the length.
struct Conv1d {
  Weights module;
  int outputs = 0;
  int taps = 0;
  int dilation = 1;
  bool bias = true;

  Signal operator()(const Signal& x, std::optional<Value> residual = {}) const {
    const std::vector<float> stored = normalised_weights(module, outputs, x.channels, taps);
    op::Convolution filter{.down = {.count = taps, .before = taps / 2 * dilation, .dilation = dilation},
                           .residual = residual};
    filter.weights.reserve(stored.size());
    for (int64_t output = 0; output < outputs; ++output) {
      for (int tap = 0; tap < taps; ++tap) {
        for (int c = 0; c < x.channels; ++c) filter.weights.push_back(stored[(output * x.channels + c) * taps + tap]);
      }
    }
    if (bias) filter.bias = nn::read_bias(module / "bias", {outputs});
    return convolve(module, x, std::move(filter));
  }
};

// A transposed convolution of gain * x, which halves the channels. It is recorded as a plain one whose outputs are the
// `rate` new points side by side, since each of those meets its own few of the taps.
Signal upsample(const Weights& module, const Signal& x, float gain, int rate, int taps) {
  const int outputs = x.channels / 2, padding = (taps - rate) / 2, reach = ceil_div(padding, rate);
  const std::vector<float> stored = normalised_weights(module, x.channels, outputs, taps);
  op::Convolution filter{.down = {.count = 2 * reach + 1, .before = reach},
                         .bias = nn::repeated(nn::read_bias(module / "bias", {outputs}), rate)};
  for (int phase = 0; phase < rate; ++phase) {
    for (int output = 0; output < outputs; ++output) {
      for (int offset = -reach; offset <= reach; ++offset) {
        const int tap = phase + padding - offset * rate;
        for (int64_t c = 0; c < x.channels; ++c)
          filter.weights.push_back(tap >= 0 && tap < taps ? gain * stored[(c * outputs + output) * taps + tap] : 0);
      }
    }
  }
  Signal y = convolve(module, x, std::move(filter));
  y.channels = outputs;
  return y;
}

// Of gain * x. Its parameters are stored as logarithms.
Signal snake(const Weights& module, const Signal& x, float gain = 1) {
  const auto filter = [&](std::string_view name, float factor) {
    std::array<float, op::Snake::kTaps> taps{};
    std::ranges::transform((module / name).vector({{1, 1, op::Snake::kTaps}, 0.05F, 0.1F}), taps.begin(),
                           [=](float tap) { return factor * tap; });
    return taps;
  };
  op::Snake snake{.up = filter("upsample.filter", 2 * gain),
                  .down = filter("downsample.lowpass.filter", 1),
                  .frequency = (module / "act.alpha").vector({{x.channels}, -1, 1}),
                  .gain = (module / "act.beta").vector({{x.channels}, 0, 1})};
  for (float& alpha : snake.frequency) alpha = std::exp(alpha);
  for (float& beta : snake.gain) beta = 1 / (std::exp(beta) + 1e-9F);
  return apply(module, x, std::move(snake));
}

Signal periodic_block(const Weights& block, Signal x, int taps, const std::vector<int>& dilations) {
  for (int i = 0; i < std::ssize(dilations); ++i) {
    const Conv1d first{block / "convs1" / i, x.channels, taps, dilations[i]},
        second{block / "convs2" / i, x.channels, taps};
    x = second(snake(block / "activations" / (2 * i + 1), first(snake(block / "activations" / (2 * i), x))), x.value);
  }
  return x;
}

Signal sum(const Signal& x, const Signal& y) {
  const op::Norm both{.source = x.value, .residual = y.value};
  return {nn::evaluate({x.program, x.width(), "sum", both}, Role::signal), x.channels};
}

// The config's lists, checked against each other.
struct Stages {
  explicit Stages(const Config& config)
      : rates(counts_of(config, "decoder_rates")),
        upsampling_taps(counts_of(config, "decoder_kernel_sizes", kMostTaps)),
        block_taps(counts_of(config, "resblock_kernel_sizes", kMostTaps)),
        dilations(config.integer_lists("resblock_dilation_sizes")) {
    const auto centred = [](int taps, int rate) { return taps >= rate && (taps - rate) % 2 == 0; };
    if (!std::ranges::equal(upsampling_taps, rates, centred))
      config.refuse("decoder_kernel_sizes", "each must exceed one of the decoder_rates by an even number");
    if (!std::ranges::all_of(block_taps, [&](int taps) { return centred(taps, 1); }))
      config.refuse("resblock_kernel_sizes", "they must be odd");
    const auto in_range = [](const std::vector<int>& list) {
      return std::ranges::all_of(list, [](int dilation) { return dilation >= 1 && dilation <= Config::kMaxCount; });
    };
    if (dilations.size() != block_taps.size() || !std::ranges::all_of(dilations, in_range))
      config.refuse("resblock_dilation_sizes", "it must have dilations for each of the resblock_kernel_sizes");
    if (std::cmp_less_equal(std::bit_width<unsigned>(config.count("decoder_dim")), rates.size()))
      config.refuse("decoder_dim", "each of the decoder_rates halves it");
  }

  std::vector<int> rates, upsampling_taps, block_taps;
  std::vector<std::vector<int>> dilations;
};

}  // namespace

AudioDecoder::AudioDecoder(Checkpoint& checkpoint, const Config& config)
    : shape_(config), scale_(config, shape_.channels) {
  const Stages stages(config);
  const Weights root(checkpoint), decoder = root / "decoder", first = root / "dec_in_proj";
  const int width = config.count("latent_dim"), blocks = static_cast<int>(stages.block_taps.size());
  Signal x = convolve(first, signal_of_features(program_, shape_.channels, shape_.channels),
                      {.weights = (first / "weight").vector({{width, shape_.channels, 1}, -0.3F, 0.3F}),
                       .bias = nn::read_bias(first / "bias", {width})});
  x = Conv1d{decoder / "conv_pre", config.count("decoder_dim"), kOuterTaps}(x);
  float gain = 1;  // turns the sum of a stage's blocks into their mean
  for (int i = 0; i < std::ssize(stages.rates); ++i) {
    const Signal input = upsample(decoder / "ups" / i / 0, x, gain, stages.rates[i], stages.upsampling_taps[i]);
    for (int j = 0; j < blocks; ++j) {
      const Signal y =
          periodic_block(decoder / "resblocks" / (i * blocks + j), input, stages.block_taps[j], stages.dilations[j]);
      x = j == 0 ? y : sum(x, y);
    }
    gain = 1 / static_cast<float>(blocks);
  }
  const Conv1d last{.module = decoder / "conv_post", .outputs = 1, .taps = kOuterTaps, .bias = false};
  x = last(snake(decoder / "activation_post", x, gain));
  program_.ops.push_back({"pool", op::Pool{{x.value}}});
  for (const char* part : {"encoder", "pre_block", "mean_proj", "logs_proj"}) (root / part).skip();
  checkpoint.finish();
}

std::vector<float> AudioDecoder::decode(const Runner& runner, std::span<const float> latents) const {
  const size_t channels = shape_.channels, length = latents.size() / kStereo / channels;
  if (length == 0 || latents.size() != kStereo * length * channels)
    fail("{} numbers are not stereo latents of {} channels", latents.size(), channels);
  std::vector<float> samples(length * shape_.hop * kStereo);
  const auto make = [&](int side) {
    std::vector<float> features(length * channels);
    for (size_t i = 0; i < features.size(); ++i)
      features[i] = scale_.own(latents[side * features.size() + i], i % channels);
    return whole_step(std::move(features), program_.feature_width);
  };
  const auto use = [&](int side, const std::vector<float>& sound) {
    for (size_t i = 0; i < sound.size(); ++i) samples[i * kStereo + side] = std::clamp(sound[i], -1.0F, 1.0F);
  };
  run(runner, program_, {kStereo, make, use});
  return samples;
}

}  // namespace sluice::diffusion::vae
