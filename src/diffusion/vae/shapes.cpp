#include "diffusion/vae/shapes.h"

#include <algorithm>

#include "base/format.h"
#include "diffusion/vae/tiling.h"
#include "diffusion/vae/vae.h"

namespace sluice::diffusion::vae {
namespace {

constexpr int kMostDepth = 16;
constexpr int kMostHop = 1 << 13;

int product_of(const Config& config, std::string_view key, int most_each, int most) {
  int product = 1;
  for (const int factor : counts_of(config, key, most_each)) {
    product *= factor;
    if (product > most) config.refuse(key, format("their product may be at most {}", most));
  }
  return product;
}

}  // namespace

std::vector<int> counts_of(const Config& config, std::string_view key, int most) {
  std::vector<int> counts = config.integers(key);
  if (counts.empty() || std::ranges::min(counts) < 1 || std::ranges::max(counts) > most)
    config.refuse(key, format("it must be a list of numbers from 1 to {}", most));
  return counts;
}

VideoShape::VideoShape(const Config& config)
    : channels(config.count("latent_channels")),
      side(product_of(config, "spatial_downsample_factors", 2, kLeastOverlap)),
      depth(product_of(config, "temporal_downsample_factors", 2, kMostDepth)),
      chunk_frames(config.count("clip_length")),
      chunk_latents(ceil_div(chunk_frames, depth)) {
  for (const char* key : {"in_channels", "out_channels"}) {
    if (config.count(key, image::kChannels) != image::kChannels) config.refuse(key, "Sluice supports only 3");
  }
  const int dropped = config.number("token_drop");
  if (dropped >= chunk_latents) config.refuse("token_drop", "it must leave some of a chunk's latents");
  if (dropped == 0) return;
  tail_latents = chunk_latents - dropped;
  tail_frames = chunk_frames - dropped * depth;
}

AudioShape::AudioShape(const Config& config)
    : channels(config.count("latent_channels")),
      hop(product_of(config, "decoder_rates", Config::kMaxCount, kMostHop)),
      sample_rate(config.size("sampling_rate")) {}

LatentScale::LatentScale(const Config& config, int channels)
    : mean_(config.numbers("latents_mean")), deviation_(config.positives("latents_std")) {
  if (mean_.empty() && deviation_.empty()) mean_.assign(channels, 0), deviation_.assign(channels, 1);
  constexpr std::string_view kReason = "it must have a number for each of the latent_channels";
  if (std::ssize(mean_) != channels) config.refuse("latents_mean", kReason);
  if (std::ssize(deviation_) != channels) config.refuse("latents_std", kReason);
}

}  // namespace sluice::diffusion::vae
