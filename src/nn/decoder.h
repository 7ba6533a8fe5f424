#pragma once

#include <vector>

#include "nn/norm.h"

namespace sluice::nn {

struct Embedding {
  Weights weights;
  int vocab_size = 0;
  int width = 0;
  float gain = 1;
};

struct Layer {
  RmsNorm pre_mix;
  Sublayer mix;
  RmsNorm pre_feed_forward;
  Sublayer feed_forward;

  Tensor operator()(Tensor x) const {
    x = x + mix(pre_mix(x));
    return x + feed_forward(pre_feed_forward(x));
  }
};

struct LmHead {
  Weights weights;
  bool tied = false;  // it is the embedding table, unless the checkpoint stores a different one
  float gain = 1;     // of the logits
};

// Records a whole language model, from tokens to logits.
Program decoder(const Embedding& embedding, const std::vector<Layer>& layers, const RmsNorm& norm, const LmHead& head);

}  // namespace sluice::nn
