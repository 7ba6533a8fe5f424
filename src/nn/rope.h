#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/config.h"

namespace sluice::nn {

// Rotary positions (Su et al., arXiv 2104.09864).
struct Rope {
  struct Variant {
    double share = 1;  // of a head that rotates, unless the config says otherwise
    // A sliding layer of a family in which those have settings of their own, or else no scaling.
    bool local = false;
    int context = 0;            // the longest that will be served, or 0 for the model's own
    std::vector<int> sections;  // of time, height and width, where the config is silent; none for text alone
  };

  std::vector<float> frequencies;  // the angle by which each pair turns from one position to the next
  std::vector<uint8_t> axes;       // of each pair, if there are sections
  float gain = 1;                  // YaRN and LongRoPE multiply the rotated part's share of a score by this
  float score_gain = 1;            // DeepSeek's YaRN multiplies whole scores by this too

  static Rope from(const Config& config, int head_dim, const Variant& variant);
};

// The model's own context, or the one that YaRN stretches it to.
int rope_positions(const Config& config);

// Llama 4's and Ministral 3's scaling of queries by their position: its slope and period, or 0.
std::pair<float, int> query_growth(const Config& config);

}  // namespace sluice::nn
