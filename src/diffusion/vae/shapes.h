#pragma once

#include <array>
#include <vector>

#include "checkpoint/config.h"

// What both halves of an autoencoder know of its config.
namespace sluice::diffusion::vae {

// The video autoencoder's pixels are normalised with ImageNet's statistics, here in levels of 255.
constexpr std::array<float, 3> kPixelMean{255 * 0.485F, 255 * 0.456F, 255 * 0.406F};
constexpr std::array<float, 3> kPixelDeviation{255 * 0.229F, 255 * 0.224F, 255 * 0.225F};

// A list that is not empty, of numbers from 1 to `most`.
std::vector<int> counts_of(const Config& config, std::string_view key, int most = Config::kMaxCount);

}  // namespace sluice::diffusion::vae
