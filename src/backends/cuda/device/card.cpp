#include "backends/cuda/backend.h"
#include "backends/cuda/device/device.h"
#include "backends/cuda/kernels/launch.h"
#include "base/error.h"
#include "base/machine.h"

namespace sluice::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next check does not report it again
  const std::string message = format("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw Error(message);
  throw DeviceError(message);
}

// CUDA_VISIBLE_DEVICES can hide every GPU from a loaded driver.
bool gpu_present() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  return status == cudaSuccess || (status != cudaErrorNoDevice && driver_loaded());
}

Card open_card() {
  if (!gpu_present()) fail("no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu");
  if (const cudaError_t status = cudaSetDevice(0); status != cudaSuccess) {
    fail(
        "the GPU cannot be used: {}. This build needs a driver for CUDA {} or later and a free GPU; or pass --device "
        "cpu",
        cudaGetErrorString(status), CUDART_VERSION / 1000);
  }
  cudaDeviceProp card;
  int clock_khz = 0, memory_khz = 0;
  check(cudaGetDeviceProperties(&card, 0), "opening the GPU");
  check(cudaDeviceGetAttribute(&clock_khz, cudaDevAttrClockRate, 0), "opening the GPU");
  check(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, 0), "opening the GPU");
  if (card.major < 8) fail("the {} is older than Ampere, which Sluice's kernels need; pass --device cpu", card.name);
  const int architecture = compiled_architecture();
  if (architecture == 0) {
    fail(
        "this build has no kernels for the {}; configure it with -DSLUICE_CUDA_ARCHITECTURES={}{}{}, or pass --device "
        "cpu",
        card.name, card.major, card.minor, card.major == 9 ? "a" : "");
  }

  // Sustained rates: the shares of their peaks that an H100 reaches.
  constexpr double kMemoryShare = 0.907, kH100Flops = 675e12, kPcie5BytesPerSecond = 50e9;
  const Gpu gpu{.multiprocessors = card.multiProcessorCount,
                .shared_bytes = static_cast<int>(card.sharedMemPerMultiprocessor),
                .hopper = architecture == 90,
                .clock_hz = clock_khz * 1e3,
                .bytes_per_second = kMemoryShare * 2e3 * memory_khz * card.memoryBusWidth / 8};
  return {gpu,
          {.name = card.name,
           .device = Device::cuda,
           .total_bytes = static_cast<int64_t>(card.totalGlobalMem),
           .bytes_per_second = gpu.bytes_per_second,
           .flops_per_second = gpu.hopper ? kH100Flops * gpu.multiprocessors / Gpu{}.multiprocessors : 0,
           .host_bytes = inspect_machine().total_bytes,
           .host_bytes_per_second = card.major >= 9 ? kPcie5BytesPerSecond : kPcie5BytesPerSecond / 2}};
}

int64_t free_device_bytes() {
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "measuring free memory");
  return static_cast<int64_t>(free);
}

}  // namespace sluice::cuda
