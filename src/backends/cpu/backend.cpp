#include "backends/cpu/backend.h"

#include "backends/cpu/executor.h"
#include "base/error.h"
#include "base/machine.h"

namespace sluice::cpu {
namespace {

constexpr int kMostThreads = 1024;

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {}

  Hardware hardware() const override {
    const Machine machine = inspect_machine();
    return {
        .name = format("{} ({}, {} thread{})", machine.processor, kernels_.name, threads_, threads_ == 1 ? "" : "s"),
        .device = Device::cpu,
        .total_bytes = machine.total_bytes,
        .free_bytes = machine.free_bytes};
  }

  Plan plan(const Program& program, const Precision& precision, const StepShape& shape) const override {
    return planner(program, precision, {.rows = shape.rows(), .readouts = shape.readouts})->describe(shape);
  }

  MemoryNeeds memory(const Program& program, const Precision& precision, const Capacity& capacity) const override {
    return planner(program, precision, capacity)->needs();
  }

  std::unique_ptr<Executor> load(const Program& program, const Precision& precision,
                                 const Capacity& capacity) const override {
    return make_executor(planner(program, precision, capacity));
  }

 private:
  std::unique_ptr<Planner> planner(const Program& program, const Precision& precision, const Capacity& capacity) const {
    return std::make_unique<Planner>(program, precision, capacity, kernels_, threads_);
  }

  const Kernels& kernels_;
  int threads_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (options.threads < 0 || options.threads > kMostThreads) {
    fail("--threads must be between 1 and {}, not {}", kMostThreads, options.threads);
  }
  const Kernels* kernels = kernels_for(options.instruction_set.value_or(instruction_sets().back()));
  if (kernels == nullptr) fail("this processor lacks the instruction set that was asked for");
  return std::make_unique<CpuBackend>(*kernels, options.threads > 0 ? options.threads : inspect_machine().cores);
}

}  // namespace sluice::cpu
