#pragma once

#include "nn/norm.h"

namespace sluice::nn {

// Linear attention by the gated delta rule. Its four input projections are one op.
struct GatedDeltaNet {
  struct Options {
    op::GatedDelta::Shape shape;
    RmsNorm::Options norm;

    static Options from(const Config& config);
  };

  Weights weights;
  Options options;

  Branch operator()(const Normed& x) const;
};

}  // namespace sluice::nn
