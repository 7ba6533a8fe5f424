#include "diffusion/vae/signal.h"

#include "base/error.h"

namespace sluice::diffusion::vae {

Signal signal_of_features(Program& program, int width, int channels, int columns) {
  program.feature_width = width;
  return {nn::features(program, 0, width, Role::signal), channels, columns};
}

Signal convolve(const Weights& module, const Signal& x, op::Convolution filter) {
  filter.input = x.value;
  filter.channels = x.channels;
  filter.columns = x.columns;
  const int64_t points = x.width() / x.channels / filter.down.stride / filter.across.stride;
  if (points * filter.outputs() > Config::kMaxSize) fail("{} is too wide; check config.json", module.path());
  filter.output = x.program->add_value(static_cast<int>(points) * filter.outputs(), Role::signal);
  const Signal y{{x.program, filter.output}, filter.outputs(), x.columns / filter.across.stride};
  x.program->ops.push_back({module.path(), std::move(filter)});
  return y;
}

}  // namespace sluice::diffusion::vae
