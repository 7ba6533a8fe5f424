#include "backends/cpu/workshop.h"

#include "base/error.h"
#include "base/machine.h"

namespace sluice::cpu {

const Kernels& chosen_kernels(const Options& options) {
  const Kernels* kernels = kernels_for(options.instruction_set.value_or(instruction_sets().back()));
  if (kernels == nullptr) fail("this processor lacks the instruction set that was asked for");
  return *kernels;
}

int chosen_threads(const Options& options) {
  constexpr int kMostThreads = 1024;
  if (options.threads < 0 || options.threads > kMostThreads) {
    fail("--threads must be between 1 and {}, not {}", kMostThreads, options.threads);
  }
  return options.threads > 0 ? options.threads : inspect_machine().cores;
}

Workshop::Workshop(std::unique_ptr<Planner> plan)
    : planner(std::move(plan)),
      arena(planner->arena().bytes),
      pages((planner->capacity.pages + planner->capacity.host_pages) * planner->needs().per_page),
      window_pages(planner->capacity.window_pages * planner->needs().per_window_page),
      states((planner->capacity.slots + planner->capacity.host_slots) * planner->needs().per_slot),
      team(planner->threads, planner->scratch_bytes()),
      frame{.kernels = planner->kernels,
            .team = team,
            .gemm = {planner->kernels, planner->precision, team, planner->most_jobs()},
            .pages = {pages.data(), planner->needs().per_page},
            .window_pages = {window_pages.data(), planner->needs().per_window_page},
            .states = {states.data(), planner->needs().per_slot},
            .batcher = {planner->program, planner->capacity}} {
  for (const int64_t offset : planner->arena().offsets) frame.buffers.push_back(arena.data() + offset);
  frame.chosen_products.reserve(planner->most_jobs());
  planner->weights().load(team.pool());
}

}  // namespace sluice::cpu
