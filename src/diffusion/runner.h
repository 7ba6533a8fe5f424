#pragma once

#include <functional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "runtime/whole_sequence.h"

namespace sluice::diffusion {

// For the small matrices that the release keeps in float32. As with a router, --quantization leaves them alone.
constexpr MatrixUse kDelicate = MatrixUse::router;

// Where the stages of a job run.
struct Runner {
  const Backend& backend;
  Precision precision;
  std::function<void()> pause = [] {};  // called after each launch; it throws to cancel

  std::unique_ptr<Executor> load(const Program& program, int rows) const {
    pause();
    return backend.load(program, precision, one_sequence(rows));
  }

  // Loads the program for this step alone.
  std::vector<float> run(const Program& program, const Step& step) const {
    return run_whole(*load(program, static_cast<int>(step.tokens.size())), step, pause);
  }

  // What a loaded program takes of the device.
  int64_t bytes(const Program& program, int rows) const {
    const Capacity capacity = one_sequence(rows);
    const MemoryNeeds needs = backend.memory(program, precision, capacity);
    return needs.weights + needs.workspace + needs.per_slot + capacity.pages * needs.per_page;
  }
};

}  // namespace sluice::diffusion
