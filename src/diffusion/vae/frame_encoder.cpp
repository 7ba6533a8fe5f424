// A residual convolutional network. A sequence is a tile, and a row holds the lines of one row of its latents.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "diffusion/vae/shapes.h"
#include "diffusion/vae/signal.h"
#include "diffusion/vae/steps.h"
#include "diffusion/vae/tiling.h"
#include "diffusion/vae/vae.h"
#include "nn/linear.h"
#include "nn/norm.h"
#include "tensor/rows.h"

namespace sluice::diffusion::vae {
namespace {

constexpr Taps kAround{.count = 3, .before = 1, .mirrored = true};
constexpr Taps kHalving{.count = 3, .stride = 2, .mirrored = true};

// It is stored with a third axis, time. Zeros precede a lone frame, so only the last tap of that axis counts.
struct Conv2d {
  Weights module;
  int outputs = 0;
  Taps taps;

  Signal operator()(const Signal& x, std::optional<Value> residual = {}) const {
    const int area = taps.count * taps.count, volume = area * taps.count;
    const Matrix stored = module.matrix({outputs, x.channels * volume});
    op::Convolution filter{
        .down = taps, .across = taps, .bias = nn::read_bias(module / "bias", {outputs}), .residual = residual};
    filter.weights.reserve(int64_t{outputs} * area * x.channels);
    for (int output = 0; output < outputs; ++output) {
      const std::vector<float> row = dense_row(stored, output);
      for (int tap = volume - area; tap < volume; ++tap) {
        for (int c = 0; c < x.channels; ++c) filter.weights.push_back(row[c * volume + tap]);
      }
    }
    release_rows(stored, 0, outputs);
    return convolve(module, x, std::move(filter));
  }
};

Signal activate(const Weights& norm, const Config& config, const Signal& x) {
  const int groups = config.count("norm_num_groups");
  if (x.channels % groups != 0) config.refuse("norm_num_groups", "it must divide each of the block_out_channels");
  return apply(norm, x,
               op::GroupNorm{.groups = groups,
                             .eps = static_cast<float>(config.positive("norm_eps")),
                             .scale = nn::Norm{norm}.scale({x.channels}),
                             .bias = nn::read_bias(norm / "bias", {x.channels})});
}

Signal residual_block(const Weights& block, const Config& config, const Signal& x, int outputs) {
  const Signal shortcut = x.channels == outputs ? x : Conv2d{block / "conv_shortcut", outputs}(x);
  const Signal inner = Conv2d{block / "conv1", outputs, kAround}(activate(block / "norm1", config, x));
  return Conv2d{block / "conv2", outputs, kAround}(activate(block / "norm2", config, inner), shortcut.value);
}

// To the nearest number with f16's 11 bits.
float rounded_to_half(float x) {
  const int unit = std::max(std::ilogb(x), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(x, -unit)), unit);
}

std::vector<float> pixels_of(const image::Bitmap& frame, const Tile& tile, int side) {
  std::vector<float> pixels;
  for (int y = 0; y < tile.down.size * side; ++y) {
    const uint8_t* line = frame.at(tile.across.start * side, tile.down.start * side + y);
    for (int i = 0; i < tile.across.size * side * image::kChannels; ++i)
      pixels.push_back((line[i] - kPixelMean[i % image::kChannels]) / kPixelDeviation[i % image::kChannels]);
  }
  return pixels;
}

}  // namespace

FrameEncoder::FrameEncoder(Checkpoint& checkpoint, const Config& config, int width)
    : shape_(config), scale_(config, shape_.channels), width_(width) {
  config.choice("spatial_padding_mode", {"reflect"});
  const std::vector<int> channels = counts_of(config, "block_out_channels");
  const std::vector<int> strides = counts_of(config, "spatial_downsample_factors");
  if (strides.size() != channels.size())
    config.refuse("spatial_downsample_factors", "it must have one for each of the block_out_channels");
  if (!std::ranges::equal(counts_of(config, "temporal_downsample_factors"), strides, std::less_equal()))
    config.refuse("temporal_downsample_factors", "each must have a spatial one that is as large");
  if (width <= 0 || width % shape_.side != 0) fail("a frame's width must be a multiple of {}", shape_.side);

  const Weights root(checkpoint), encoder = root / "encoder";
  const int columns = std::min(width, kTileSide), moments = 2 * shape_.channels;
  Signal x = signal_of_features(program_, shape_.side * columns * image::kChannels, image::kChannels, columns);
  x = Conv2d{encoder / "conv_in", channels.front(), kAround}(x);
  for (int i = 0; i < std::ssize(channels); ++i) {
    const Weights level = encoder / "down_blocks" / i;
    for (int j = 0; j < config.count("layers_per_block"); ++j)
      x = residual_block(level / "resnets" / j, config, x, channels[i]);
    if (strides[i] > 1) x = Conv2d{level / "downsamplers.0.conv", channels[i], kHalving}(x);
  }
  x = Conv2d{encoder / "conv_out", moments, kAround}(activate(encoder / "norm_out", config, x));
  x = Conv2d{root / "quant_conv", moments}(x);
  program_.ops.push_back({"pool", op::Pool{{x.value}}});
  for (const char* part : {"post_quant_conv", "decoder"}) (root / part).skip();
  checkpoint.finish();
}

VideoLatents FrameEncoder::encode(const Runner& runner, const image::Bitmap& frame,
                                  std::span<const float> noise) const {
  VideoLatents latents{1, frame.height / shape_.side, frame.width / shape_.side};
  const int64_t channels = shape_.channels, points = int64_t{latents.height} * latents.width;
  if (frame.width != width_ || frame.height % shape_.side != 0 || points == 0 || std::ssize(noise) != points * channels)
    fail("a frame of {}x{} pixels, or its noise, does not suit the encoder", frame.width, frame.height);

  const std::vector<Tile> tiles = tiles_of(latents.height, latents.width, shape_.side);
  std::vector<float> moments(points * 2 * channels);  // of each point, the means and then the log variances
  const auto make = [&](int index) {
    return whole_step(pixels_of(frame, tiles[index], shape_.side), program_.feature_width);
  };
  const auto blend = [&](int index, const std::vector<float>& own) {
    const auto& [down, across] = tiles[index];
    const std::vector<float> shares = tiles[index].shares(1);
    for (int64_t i = 0; i < std::ssize(shares); ++i) {
      const int64_t point = (down.start + i / across.size) * latents.width + across.start + i % across.size;
      for (int c = 0; c < 2 * channels; ++c) moments[point * 2 * channels + c] += shares[i] * own[i * 2 * channels + c];
    }
  };
  run(runner, program_, {static_cast<int>(tiles.size()), make, blend});

  for (int64_t point = 0; point < points; ++point) {
    const float* mean = &moments[point * 2 * channels];
    for (int c = 0; c < channels; ++c) {
      const float deviation = std::exp(std::clamp(mean[channels + c], -30.0F, 20.0F) / 2);
      latents.values.push_back(scale_.normalised(rounded_to_half(mean[c] + deviation * noise[c * points + point]), c));
    }
  }
  return latents;
}

}  // namespace sluice::diffusion::vae
