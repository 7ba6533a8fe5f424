#include "backends/cuda/backend.h"

#include <algorithm>
#include <filesystem>

#include "backends/cuda/device/device.h"
#include "backends/cuda/plan/offload.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

class CudaBackend : public Backend {
 public:
  CudaBackend(Card card, const Options& options, bool real) : card_(std::move(card)), options_(options), real_(real) {
    card_.gpu.tiling_seed = options.tiling_seed;
    if (!options.portable_kernels) return;
    card_.gpu.hopper = false;
    card_.gpu.shared_bytes = 100 * 1024;  // the least of any supported card
  }

  Hardware hardware() const override {
    Hardware hardware = card_.hardware;
    hardware.free_bytes = real_ ? free_device_bytes() : hardware.total_bytes;
    return hardware;
  }

  Plan plan(const Program& program, const Precision& precision, const StepShape& shape) const override {
    const Capacity capacity{
        .slots = shape.decodes() + 1,
        .context = 1,
        .rows = shape.rows(),
        .readouts = shape.readouts,
        .drafts = std::max(shape.drafted, ceil_div(shape.draft_rows, std::max(shape.decodes(), 1)))};
    return Layout(card_.gpu, program, precision, capacity, nullptr, Offload::of(program, options_).get())
        .schedule(shape)
        .plan;
  }

  MemoryNeeds memory(const Program& program, const Precision& precision, const Capacity& capacity) const override {
    constexpr int64_t kGraphsAndKernels = int64_t{384} << 20;  // what the driver allocates after loading
    MemoryNeeds needs =
        Layout(card_.gpu, program, precision, capacity, nullptr, Offload::of(program, options_).get()).memory.needs();
    needs.workspace += kGraphsAndKernels;
    return needs;
  }

  std::unique_ptr<Executor> load(const Program& program, const Precision& precision,
                                 const Capacity& capacity) const override {
    if (!real_) fail("the planning back end cannot load a model");
    return make_executor(card_.gpu, program, precision, capacity, options_);
  }

 private:
  Card card_;
  Options options_;
  bool real_;
};

}  // namespace

bool driver_loaded() {
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  return std::make_unique<CudaBackend>(open_card(), options, true);
}

std::unique_ptr<Backend> make_planning_backend(const Options& options) {
  const Hardware h100{.name = "NVIDIA H100 80GB HBM3",
                      .device = Device::cuda,
                      .total_bytes = int64_t{81559} << 20,
                      .bytes_per_second = Gpu{}.bytes_per_second,
                      .flops_per_second = 675e12};
  return std::make_unique<CudaBackend>(Card{Gpu{}, h100}, options, false);
}

}  // namespace sluice::cuda
