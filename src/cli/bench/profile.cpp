#include "cli/bench/profile.h"

#include <algorithm>

#include "base/error.h"
#include "cli/video_model.h"
#include "diffusion/rehearsal.h"
#include "engine/sizing.h"
#include "runtime/traffic.h"
#include "runtime/whole_sequence.h"

namespace sluice::cli::bench {
namespace {

// The capacity that `serve` would have, since kernels may depend on it, with slots enough for the largest batch.
Capacity capacity_for(const Prepared& prepared, const std::vector<Measure>& measures) {
  EngineOptions options = prepared.options;
  int sequences = options.max_num_seqs.value_or(1);
  for (const Measure& measure : measures) {
    if (measure.kind == Measure::Kind::decode) sequences = std::max(sequences, measure.size);
  }
  options.max_num_seqs = sequences;
  return plan_capacity(prepared.model, *prepared.backends.front(), prepared.precision, options);
}

FoldedPlan median_of(const std::vector<FoldedPlan>& repeats) {
  FoldedPlan median = repeats.front();
  median.total.seconds = 0;
  for (size_t i = 0; i < median.folds.size(); ++i) {
    std::vector<double> times;
    times.reserve(repeats.size());
    for (const FoldedPlan& repeat : repeats) times.push_back(repeat.folds.at(i).cost.seconds);
    median.total.seconds += median.folds[i].cost.seconds = quantile(times, 0.5);
  }
  return median;
}

}  // namespace

// It runs as in a job, launch by launch. The first run warms up.
Profile profile_denoising(const Bench& settings, const Measure& measure) {
  const ModelFlags& flags = settings.model;
  const auto [folder, options] = locate_video_model(flags);
  const auto [backend, precision] = open_device(flags);
  const auto [program, step] = diffusion::rehearse(folder, *backend, precision, options, flags.hf_overrides,
                                                   {.seconds = measure.size}, settings.prompt_tokens);
  const int rows = static_cast<int>(step.tokens.size());
  const Plan plan = backend->plan(program, precision, shape_of(step));
  const Hardware hardware = backend->hardware();
  const std::unique_ptr<Executor> executor = backend->load(program, precision, one_sequence(rows));
  std::vector<FoldedPlan> repeats(settings.repeats);
  std::vector<double> walls;
  for (int repeat = -1; repeat < settings.repeats; ++repeat) {
    const Clock::time_point start = Clock::now();
    run_whole(*executor, step, [] {});
    if (repeat < 0) continue;
    walls.push_back(seconds_between(start, Clock::now()));
    repeats[repeat].add(plan, hardware, executor->last_launch_seconds());
  }
  return {.plan = median_of(repeats), .wall_seconds = quantile(walls, 0.5), .context = rows};
}

Profiler::Profiler(const Bench& settings, const std::vector<Measure>& measures)
    : settings_(settings),
      prepared_(prepare(settings.model, Purpose::tokens)),
      hardware_(prepared_.backends.front()->hardware()),
      capacity_(capacity_for(prepared_, measures)),
      executor_(prepared_.backends.front()->load(prepared_.model.program, prepared_.precision, capacity_)),
      scheduler_(capacity_, {.speculation = prepared_.options.speculation,
                             .most_drafted = prepared_.model.program.drafter ? capacity_.drafts : 0}),
      prompts_(prepared_.model.program.vocab_size(), settings.sampling.seed) {}

Profile Profiler::run(const Measure& measure) {
  return measure.kind == Measure::Kind::decode ? decode(measure) : prefill(measure.size);
}

// Sequences stay from one decode to the next, so a list of batch sizes reads each prompt once.
Profile Profiler::decode(const Measure& measure) {
  const int sequences = measure.size;
  keep_requests(sequences);
  while (std::ssize(requests_) < sequences) add_request(settings_.prompt_tokens, capacity_.context);
  const auto submit_whole_batch = [&] {
    const StepShape shape = submit();
    if (shape.decodes() < sequences || shape.draft_rows < sequences * measure.drafts) {
      fail("the context, the KV cache or a step is too small for {}: lower N, --prompt-tokens or --steps",
           measure.name);
    }
    return shape;
  };
  for (bool reading = true; reading; collect()) {
    const StepShape shape = submit();
    reading = shape.prefill_rows > 0;
  }

  submit_whole_batch();
  Clock::time_point start;
  for (int step = -kWarmUpSteps; step < settings_.steps; ++step) {
    if (step == 0) start = Clock::now();
    submit_whole_batch();
    collect();
  }
  Profile profile{.wall_seconds = seconds_between(start, Clock::now()) / settings_.steps};
  collect();

  std::vector<FoldedPlan> repeats(settings_.repeats);
  for (FoldedPlan& repeat : repeats) {
    const StepShape shape = submit_whole_batch();
    collect();
    time_launches(shape, repeat);
    if (&repeat == repeats.data()) profile.context = shape.context;
  }
  profile.plan = median_of(repeats);
  return profile;
}

// A prompt longer than a step adds up its chunks.
Profile Profiler::prefill(int tokens) {
  keep_requests(0);
  std::vector<FoldedPlan> repeats(settings_.repeats);
  std::vector<double> walls(settings_.repeats);
  for (int repeat = -1; repeat < settings_.repeats; ++repeat) {
    add_request(tokens, 1);
    while (!scheduler_.idle()) {
      const Clock::time_point start = Clock::now();
      const StepShape shape = submit();
      collect();
      if (repeat < 0) continue;
      walls[repeat] += seconds_between(start, Clock::now());
      time_launches(shape, repeats[repeat]);
    }
  }
  keep_requests(0);
  return {.plan = median_of(repeats), .wall_seconds = quantile(walls, 0.5)};
}

void Profiler::add_request(int prompt_tokens, int max_tokens) {
  Request request{.prompt = prompts_.next(prompt_tokens),
                  .sampling = settings_.sampling.over({.temperature = 0, .seed = next_id_}),
                  .max_tokens = max_tokens};
  requests_.push_back(next_id_++);
  scheduler_.add(requests_.back(),
                 normalise(std::move(request), prepared_.model.program.vocab_size(), capacity_.context));
}

void Profiler::keep_requests(int count) {
  for (; std::ssize(requests_) > count; requests_.pop_back()) scheduler_.cancel(requests_.back());
}

StepShape Profiler::submit() {
  const Step* step = scheduler_.next_step();
  if (step == nullptr)
    fail("the context of {} tokens is too small: lower --prompt-tokens or --steps", capacity_.context);
  executor_->submit(*step);
  return shape_of(*step);
}

void Profiler::collect() {
  scheduler_.complete(executor_->collect());
  scheduler_.take_deliveries();
}

// The plan that ran serves a whole bucket of steps, so bytes come from a plan made at this step's own context.
void Profiler::time_launches(const StepShape& shape, FoldedPlan& into) {
  const std::vector<double> seconds = executor_->last_launch_seconds();
  const Plan plan = prepared_.backends.front()->plan(prepared_.model.program, prepared_.precision, shape);
  if (!std::ranges::equal(plan.launches, executor_->last_plan().launches, {}, &Launch::kernel, &Launch::kernel) ||
      seconds.size() != plan.launches.size()) {
    fail("the step ran other launches than its plan lists");
  }
  into.add(plan, hardware_, seconds);
}

}  // namespace sluice::cli::bench
