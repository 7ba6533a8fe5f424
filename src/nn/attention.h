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
    bool may_slide = false;  // the caller applies the config's sliding windows
  };

  struct Options {
    op::Attention::Shape shape;
    std::vector<float> frequencies;
    float rope_gain = 1;
    std::optional<RmsNorm::Options> qk_norm;

    static Options from(const Config& config, const Variant& variant);
  };

  Weights weights;
  Options options;

  Branch operator()(const Normed& x) const;
};

}  // namespace sluice::nn
