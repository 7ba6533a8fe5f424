#pragma once

#include "nn/norm.h"

// The mixers whose memory is a state of fixed size. Each is a rule of op::GatedDelta between projections.
namespace sluice::nn {

// Linear attention by the gated delta rule. Its four input projections are one op.
struct GatedDeltaNet {
  Weights weights;
  Config config;
  bool interleaved = false;  // in_proj_qkvz and in_proj_ba hold the four, key head by key head

  Branch operator()(const Normed& x) const;
};

// The same with a decay for each channel. That and the output gate come through a low rank.
struct KimiDeltaAttention {
  Weights weights;
  int heads = 0;
  int head_dim = 0;
  int conv_width = 0;
  Norm::Options norm;

  Branch operator()(const Normed& x) const;
};

struct Mamba2 {
  Weights weights;
  Config config;

  Branch operator()(const Normed& x) const;
};

}  // namespace sluice::nn
