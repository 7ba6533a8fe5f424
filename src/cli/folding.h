#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/backend.h"

// Sums up a plan for people: `explain` and `bench --profile` print the same rows.
namespace sluice::cli {

struct Cost {
  int launches = 0;
  int64_t weight_bytes = 0;
  int64_t state_bytes = 0;  // of the KV cache and the recurrent state
  int64_t activation_bytes = 0;
  double flops = 0;
  double bound_seconds = 0;  // each launch at the hardware's bandwidth or arithmetic peak, whichever is slower
  double seconds = 0;        // as measured

  int64_t bytes() const { return weight_bytes + state_bytes + activation_bytes; }
  void add(const Launch& launch, const Hardware& hardware, double measured);
};

// The launches that do one job in different layers.
struct Fold {
  std::string op;  // the label without its layer, such as "mlp.down_proj"
  int part = 0;    // tells apart an op's launches of one kernel
  Launch first;
  Cost cost;
};

struct FoldedPlan {
  std::vector<Fold> folds;  // in the order of their first launches
  Cost total;

  // `seconds` is empty, or has a time for each launch.
  void add(const Plan& plan, const Hardware& hardware, std::span<const double> seconds = {});
};

}  // namespace sluice::cli
