#include "backends/cuda/device/expert_host.h"

#include <atomic>
#include <chrono>
#include <future>

#include "backends/cuda/device/host_slabs.h"
#include "backends/cuda/device/upload.h"

namespace sluice::cuda {
namespace {

// The first spans the GPU's part of a decode step. After it, the second is the most that a step is held up.
constexpr std::chrono::milliseconds kSpinTime{20};
constexpr std::chrono::microseconds kNap{500};

}  // namespace

ExpertHost::ExpertHost(Offload& offload, const LoadOnHost& load, int most_rows) {
  std::vector<const op::Moe*> mixtures;
  size_t width = 0, experts = 0;
  for (const Offload::Layer& layer : offload.layers) {
    const op::Moe& moe = *mixtures.emplace_back(&offload.moe_of(layer));
    width = std::max<size_t>(
        {width, static_cast<size_t>(moe.experts.front().up.cols), static_cast<size_t>(moe.experts.front().down.rows)});
    experts = std::max<size_t>(experts, moe.routed_experts());
  }
  signals_ = allocate_pinned<HostSignals>(1);
  *signals_ = {};
  x_ = allocate_pinned<float>(most_rows * width);
  y_ = allocate_pinned<float>(most_rows * width);
  scores_ = allocate_pinned<float>(std::max(most_rows, 2) * experts);
  offload.desk = {signals_.get(), x_.get(), scores_.get(), y_.get()};

  auto packed = std::async(std::launch::async, load, mixtures, most_rows);
  if (offload.layers.front().bank) store_banks(offload);
  host_ = packed.get();
  thread_ = std::jthread([this, &offload](const std::stop_token& stop) { serve(stop, offload); });
}

// The GPU packs each layer in the place to which it will return.
void ExpertHost::store_banks(Offload& offload) {
  std::vector<std::future<std::shared_ptr<std::byte>>> pinned;
  pinned.reserve(offload.layers.size());
  for (const Offload::Layer& layer : offload.layers) {
    pinned.push_back(std::async(std::launch::async, pin_slab, 0, layer.bank->size()));
  }
  for (Offload::Layer& layer : offload.layers) {
    upload_weights(*layer.bank);
    std::byte* stored = banks_.emplace_back(pinned[banks_.size()].get()).get();
    check(cudaMemcpy(stored, offload.bank_start, layer.bank->size(), cudaMemcpyDefault), "storing experts");
    layer.stored = stored;
  }
}

void ExpertHost::serve(const std::stop_token& stop, const Offload& offload) {
  const HostDesk& desk = offload.desk;
  const std::atomic_ref request(desk.signals->request);
  auto last_served = std::chrono::steady_clock::now();
  while (!stop.stop_requested()) {
    const HostSignals::Request asked = request.load(std::memory_order_acquire);
    if (asked.rows == 0) {
      host_.idle();
      if (std::chrono::steady_clock::now() - last_served > kSpinTime) std::this_thread::sleep_for(kNap);
      continue;
    }
    request.store({}, std::memory_order_relaxed);
    const Offload::Layer& layer = offload.layers[asked.mixture];
    const float* forecast =
        asked.rows == 1 && layer.forecasts ? desk.scores + offload.moe_of(layer).routed_experts() : nullptr;
    host_.mix(asked.mixture, asked.rows, desk.x, desk.scores, forecast, desk.y);
    std::atomic_ref(desk.signals->answered).store(1, std::memory_order_release);
    last_served = std::chrono::steady_clock::now();
  }
}

}  // namespace sluice::cuda
