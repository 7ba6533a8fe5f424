#pragma once

#include <vector>

#include "checkpoint/config.h"

namespace sluice::nn {

// The angle by which each rotating pair of a head turns from one position to the next (Su et al., arXiv 2104.09864).
// `rotary_share` of the head rotates unless the config says otherwise. For text, the three axes of multimodal RoPE
// hold the same position, so its sections change nothing.
std::vector<float> rope_frequencies(const Config& config, int head_dim, double rotary_share);

// YaRN lengthens the rotated part of queries and keys, which multiplies that part's share of a score by this.
float rope_gain(const Config& config);

// The model's own context, or the one that YaRN stretches it to.
int rope_positions(const Config& config);

}  // namespace sluice::nn
