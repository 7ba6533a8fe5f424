#pragma once

#include "nn/tensor.h"

namespace sluice::nn {

struct RmsNorm {
  struct Options {
    float eps = 0;
    bool zero_centred = false;  // it scales by 1 + weight

    static Options from(const Config& config, bool zero_centred);
  };

  Weights weights;
  Options options;

  op::RmsNorm over(int width) const;
  Normed operator()(Tensor x) const { return {x, over(x.width())}; }
};

}  // namespace sluice::nn
