#include "nn/norm.h"

namespace sluice::nn {

RmsNorm::Options RmsNorm::Options::from(const Config& config, bool zero_centred) {
  return {static_cast<float>(config.positive("rms_norm_eps", 1e-6)), zero_centred};
}

op::RmsNorm RmsNorm::over(int width) const {
  const float offset = options.zero_centred ? 1 : 0;
  std::vector<float> scale = (weights / "weight").vector({{width}, 0.9F - offset, 1.1F - offset});
  for (float& factor : scale) factor += offset;
  return {std::move(scale), options.eps};
}

}  // namespace sluice::nn
