#include "diffusion/noise.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

namespace sluice::diffusion {
namespace {

constexpr int64_t kBlock = 16;

// Box and Muller's transform, which pairs the two halves of a block of uniform values.
void make_normal(std::span<float> block) {
  for (int j = 0; j < kBlock / 2; ++j) {
    const float radius = std::sqrt(-2 * std::log(1 - block[j]));
    const float angle = 2 * std::numbers::pi_v<float> * block[j + kBlock / 2];
    block[j] = radius * std::cos(angle);
    block[j + kBlock / 2] = radius * std::sin(angle);
  }
}

}  // namespace

std::vector<float> Noise::draw(int64_t count) {
  const auto uniform = [&] { return static_cast<float>(bits_() & 0xFFFFFFU) * 0x1p-24F; };
  std::vector<float> values(std::max(count, kBlock));
  const std::span all(values);
  std::ranges::generate(values, uniform);
  for (size_t first = 0; first + kBlock <= values.size(); first += kBlock) make_normal(all.subspan(first, kBlock));
  if (values.size() % kBlock != 0) {
    std::ranges::generate(all.last(kBlock), uniform);
    make_normal(all.last(kBlock));
  }
  values.resize(count);
  return values;
}

}  // namespace sluice::diffusion
