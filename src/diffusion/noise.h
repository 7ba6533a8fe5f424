#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace sluice::diffusion {

// Standard normal values, the same as torch.randn draws from a CPU generator with that seed. So a seed starts from the
// noise that it has in diffusers, on every device.
class Noise {
 public:
  explicit Noise(uint64_t seed) : bits_(static_cast<uint32_t>(seed)) {}

  // torch has another method for fewer than 16, which this does not follow.
  std::vector<float> draw(int64_t count);

 private:
  std::mt19937 bits_;
};

}  // namespace sluice::diffusion
