#pragma once

#include "nn/norm.h"

namespace sluice::nn {

// Linear attention by the gated delta rule. Its four input projections are one op.
struct GatedDeltaNet {
  struct Options {
    op::GatedDelta::Shape shape;
    RmsNorm::Options norm;
    bool interleaved = false;  // in_proj_qkvz and in_proj_ba hold the four, key head by key head

    static Options from(const Config& config, bool interleaved);
  };

  Weights weights;
  Options options;

  Branch operator()(const Normed& x) const;
};

}  // namespace sluice::nn
