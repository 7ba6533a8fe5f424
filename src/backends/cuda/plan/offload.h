#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backends/cuda/backend.h"
#include "backends/cuda/plan/layout.h"

namespace sluice::cuda {

// A program whose first mixtures keep their routed experts in host memory. In a step of few rows the host runs them,
// while the GPU runs the shared expert. In a larger one they are copied to the GPU, each layer over the one before.
class Offload {
 public:
  struct Layer {
    std::optional<size_t> router_op;
    size_t first_op = 0;  // before which the rows are handed over
    size_t op = 0;        // of the routed experts
    // The scores are followed by what the next layer's router makes of this one's input. That names most of the experts
    // to be chosen there (Eliseev and Mazur, arXiv 2312.17238), which the host can thus fetch while the GPU is busy.
    bool forecasts = false;
    // If any step can be large: their places on the device, and a copy of those bytes in pinned memory.
    std::optional<DeviceMemory> bank;
    const std::byte* stored = nullptr;
  };

  // Null if nothing of the program stays on the host.
  static std::unique_ptr<Offload> of(const Program& whole, const Options& options);

  Offload(Program whole, int mixtures);

  const op::Moe& moe_of(const Layer& layer) const { return std::get<op::Moe>(program.ops[layer.op].kind); }

  // In place of the op's own planner. Empty if it keeps that.
  OpPlanner place(const Op& op, Layout& layout);

  Program program;  // in which a router and a shared expert are ops of their own
  std::vector<Layer> layers;
  std::byte* bank_start = nullptr;
  HostDesk desk;

 private:
  void add_apart(const std::string& label, op::Moe moe);
  void add_forecast(const Matrix& router);
  void reserve(Layout& layout);
  void hand_over(const Layer& layer, Scheduler& scheduler) const;
  OpPlanner place_routed(Layer& layer, Layout& layout) const;

  unsigned* arrivals_ = nullptr;
};

}  // namespace sluice::cuda
