#include "backends/cuda/backend.h"
#include "backends/cuda/device/device.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

[[noreturn]] void built_without_cuda() {
  fail(
      "this build of Sluice has no CUDA kernels; build it with scripts/run on the machine with the GPU, or pass "
      "--device cpu");
}

}  // namespace

bool gpu_present() { return driver_loaded(); }

Card open_card() { built_without_cuda(); }

int64_t free_device_bytes() { built_without_cuda(); }

std::unique_ptr<Executor> make_executor(const Gpu&, const Program&, const Precision&, const Capacity&, const Options&) {
  built_without_cuda();
}

}  // namespace sluice::cuda
