#pragma once

#include <optional>
#include <vector>

#include "nn/norm.h"

namespace sluice::nn {

// Causal grouped-query attention with rotary positions.
struct Attention {
  // What a family fixes, where its configs are silent.
  struct Variant {
    std::optional<RmsNorm::Options> qk_norm;
    bool gated = false;
    double rotary_share = 1;
  };

  struct Options {
    op::Attention::Shape shape;
    std::vector<float> frequencies;
    float rope_gain = 1;
    float score_scale = 0;
    std::optional<RmsNorm::Options> qk_norm;

    static Options from(const Config& config, const Variant& variant);
    Options unrotated() const;
  };

  Weights weights;
  Options options;

  Branch operator()(const Normed& x) const;
};

// The config's window, if it is switched on. Attention applies none, so it is right only for a context that fits.
std::optional<int> sliding_window(const Config& config);

// The longest context in which Attention computes what the config describes.
int served_positions(const Config& config);

}  // namespace sluice::nn
