#include "nn/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

namespace sluice::nn {
namespace {

using Scaling = std::function<double(double frequency)>;

// Slows the pairs that turn few times over the original context, keeps the fast ones, and blends those between.
Scaling llama3_scaling(const Config& rope) {
  const double factor = rope.positive("factor");
  const double few_turns = rope.positive("low_freq_factor");
  const double many_turns = rope.positive("high_freq_factor");
  const double context = rope.positive("original_max_position_embeddings");
  if (many_turns <= few_turns) rope.refuse("high_freq_factor", "it must exceed low_freq_factor");
  return [=](double frequency) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    return std::lerp(frequency / factor, frequency, std::clamp((turns - few_turns) / (many_turns - few_turns), 0., 1.));
  };
}

Scaling scaling_of(const Config& rope) {
  const std::string type = rope.choice(rope.has("rope_type") ? "rope_type" : "type", {"default", "linear", "llama3"});
  if (type == "llama3") return llama3_scaling(rope);
  const double factor = type == "linear" ? rope.positive("factor") : 1;
  return [=](double frequency) { return frequency / factor; };
}

}  // namespace

std::vector<float> rope_frequencies(const Config& config, int head_dim, double rotary_share) {
  // A setting lies in the older rope_scaling, in rope_parameters, or beside them.
  std::vector<Config> holders;
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (!config.is_empty(key)) holders.push_back(config.child(key));
  }
  const Scaling scaled = holders.empty() ? std::identity() : scaling_of(holders.front());
  const auto holder_of = [&](std::string_view key) {
    const auto found = std::ranges::find_if(holders, [&](const Config& holder) { return holder.has(key); });
    return found == holders.end() ? config : *found;
  };

  const double theta = holder_of("rope_theta").positive("rope_theta", 10'000);
  constexpr std::string_view kShare = "partial_rotary_factor";
  const double share = holder_of(kShare).positive(kShare, rotary_share);
  const int dims = share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (dims == 0 || dims % 2 != 0) holder_of(kShare).refuse(kShare, "an even number of a head's dimensions must rotate");

  std::vector<float> frequencies(dims / 2);
  for (int j = 0; j < dims / 2; ++j) frequencies[j] = static_cast<float>(scaled(std::pow(theta, -2.0 * j / dims)));
  return frequencies;
}

}  // namespace sluice::nn
