#pragma once

#include <memory>
#include <vector>

#include "cli/bench/workload.h"
#include "cli/commands.h"
#include "cli/folding.h"
#include "cli/loading.h"
#include "engine/scheduler.h"

namespace sluice::cli::bench {

struct Profile {
  FoldedPlan plan;          // each fold's time is its median over the repeats
  double wall_seconds = 0;  // of a decode step with two in flight, or of a whole prompt
  int context = 0;          // the mean of the sequences'
};

// One step of a video model, on a clip of the usual size and the measure's seconds.
Profile profile_denoising(const Bench& settings, const Measure& measure);

// Runs real steps on an executor, with no server or engine thread, and times each launch.
class Profiler {
 public:
  // Loads the model with room for all of `measures`, which are decodes and prefills.
  Profiler(const Bench& settings, const std::vector<Measure>& measures);

  Profile run(const Measure& measure);

 private:
  Profile decode(const Measure& measure);
  Profile prefill(int tokens);
  void add_request(int prompt_tokens, int max_tokens);
  void keep_requests(int count);
  StepShape submit();
  void collect();
  void time_launches(const StepShape& shape, FoldedPlan& into);

  const Bench& settings_;
  Prepared prepared_;
  Hardware hardware_;
  Capacity capacity_;
  std::unique_ptr<Executor> executor_;
  Scheduler scheduler_;
  Prompts prompts_;
  std::vector<RequestId> requests_;
  RequestId next_id_ = 0;
};

}  // namespace sluice::cli::bench
