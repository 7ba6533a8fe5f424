#include "diffusion/vae/steps.h"

namespace sluice::diffusion::vae {

// A GPU's steps are short, and queued ahead so that it works while the host does. A CPU's are long enough to need
// pauses within.
void run(const Runner& runner, const Program& program, const Steps& steps) {
  const std::unique_ptr<Executor> executor = runner.load(program, steps.make(0).sequences.front().rows);
  if (runner.backend.hardware().device == Device::cpu) {
    for (int index = 0; index < steps.count; ++index)
      steps.use(index, run_whole(*executor, steps.make(index), runner.pause));
    return;
  }
  const auto queue = [&](int index) {
    if (index < steps.count) executor->submit(steps.make(index));
  };
  for (int index = 0; index < kStepsInFlight; ++index) queue(index);
  for (int index = 0; index < steps.count; ++index) {
    executor->collect();
    const std::vector<float> vectors = executor->take_vectors();
    queue(index + kStepsInFlight);
    steps.use(index, vectors);
    runner.pause();
  }
}

}  // namespace sluice::diffusion::vae
