#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "backends/cuda/device/handles.h"
#include "backends/cuda/plan/offload.h"

namespace sluice::cuda {

// The host's side of an Offload: the experts in both forms, and a thread that answers the GPU.
class ExpertHost {
 public:
  // Fills in what `offload` lacks for running. A Layout must have placed it on the device.
  ExpertHost(Offload& offload, const LoadOnHost& load, int most_rows);

 private:
  void store_banks(Offload& offload);
  void serve(const std::stop_token& stop, const Offload& offload);

  PinnedArray<HostSignals> signals_;
  PinnedArray<float> x_, scores_, y_;
  std::vector<std::shared_ptr<std::byte>> banks_;
  MixOnHost host_;
  std::jthread thread_;
};

}  // namespace sluice::cuda
