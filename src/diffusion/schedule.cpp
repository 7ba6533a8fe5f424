#include "diffusion/schedule.h"

namespace sluice::diffusion {

Schedule::Schedule(int levels, double shift) {
  for (int level = levels - 1; level >= 0; --level) {
    const double even = static_cast<double>(level) / (levels - 1);
    noise_.push_back(static_cast<float>(shift * even / (1 + (shift - 1) * even)));
  }
}

}  // namespace sluice::diffusion
