#include "backends/cpu/backend.h"

#include "backends/cpu/executor.h"
#include "backends/cpu/workshop.h"
#include "base/format.h"
#include "base/machine.h"

namespace sluice::cpu {
namespace {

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
  return std::make_unique<CpuBackend>(chosen_kernels(options), chosen_threads(options));
}

}  // namespace sluice::cpu
