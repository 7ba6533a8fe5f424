#pragma once

#include <memory>
#include <optional>

#include "backends/cuda/plan/scheduler.h"

namespace sluice::cuda {

// An op::Moe with its weights placed.
struct Mixture {
  // Experts of one shape and format. Biases are laid out as the row scales are.
  struct Bank {
    PackedMatrix up, down;  // gate and up alternate, if there is a gate
    const float* up_biases = nullptr;
    const float* down_biases = nullptr;
    const op::Moe::Expert* first = nullptr;

    int width() const { return first->up.rows; }
    Bank operator[](int expert) const;
  };

  Mixture(const op::Moe& moe, DeviceMemory& memory);

  int width() const { return moe.experts.front().down.rows; }
  int hidden_width() const { return std::max(routed.width(), shared ? shared->width() : 0); }

  // Adds the launches that fill Routing::logits, if an earlier op has not.
  Routing plan_router(const Gemm& input, Scheduler& scheduler) const;

  // Adds what the routed experts, the shared one or both read of their weights.
  void tally_up(Tally& tally, bool of_routed, bool of_shared) const;
  void tally_down(Tally& tally, bool of_routed, bool of_shared) const;

  // Completes a Combine, and adds it.
  void plan_sum(Combine combine, Scheduler& scheduler) const;

  const op::Moe& moe;
  Routing routing;
  PackedMatrix router;
  bool shared_grouped = false;  // the shared expert is the last of `routed`
  Bank routed;
  std::optional<Bank> shared;

 private:
  Bank pack(const std::vector<const op::Moe::Expert*>& experts, DeviceMemory& memory);
  const float* upload(std::vector<float> values, DeviceMemory& memory);

  std::vector<std::shared_ptr<const std::vector<float>>> uploaded_;
};

// The three ways to run it; see kernels/moe.h. The first two are false, and add nothing, unless they suit the step.
bool plan_by_strips(const Mixture& mixture, Scheduler& scheduler);
bool plan_in_one_launch(const Mixture& mixture, Scheduler& scheduler);
void plan_grouped_gemms(const Mixture& mixture, Scheduler& scheduler);

}  // namespace sluice::cuda
