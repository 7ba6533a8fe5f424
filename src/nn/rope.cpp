#include "nn/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <optional>

namespace sluice::nn {
namespace {

using Scaling = std::function<double(int pair, double frequency)>;

// A setting lies in the older rope_scaling, in rope_parameters, or beside them.
Config holder_of(const Config& config, std::string_view key) {
  for (const char* child : {"rope_scaling", "rope_parameters"}) {
    if (!config.is_empty(child) && config.child(child).has(key)) return config.child(child);
  }
  return config;
}

struct Variant {
  std::string type = "default";
  std::optional<Config> settings;
};

Variant variant_of(const Config& config) {
  for (const char* child : {"rope_scaling", "rope_parameters"}) {
    if (config.is_empty(child)) continue;
    const Config rope = config.child(child);
    return {
        rope.choice(rope.has("rope_type") ? "rope_type" : "type", {"default", "linear", "llama3", "yarn", "divided"}),
        rope};
  }
  return {};
}

// Slows the pairs that turn few times over the original context, keeps the fast ones, and blends those between.
Scaling llama3_scaling(const Config& rope) {
  const double factor = rope.positive("factor");
  const double few_turns = rope.positive("low_freq_factor");
  const double many_turns = rope.positive("high_freq_factor");
  const double context = rope.positive("original_max_position_embeddings");
  if (many_turns <= few_turns) rope.refuse("high_freq_factor", "it must exceed low_freq_factor");
  return [=](int, double frequency) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    return std::lerp(frequency / factor, frequency, std::clamp((turns - few_turns) / (many_turns - few_turns), 0., 1.));
  };
}

double original_context(const Config& config) {
  constexpr std::string_view kKey = "original_max_position_embeddings";
  return holder_of(config, kKey).size(kKey, config.size("max_position_embeddings"));
}

// YaRN (Peng et al., arXiv 2309.00071) does the same, but blends by the pair's index.
Scaling yarn_scaling(const Config& rope, double context, double theta, int dims) {
  const double factor = rope.positive("factor");
  const auto pair_that_turns = [=](double times) {
    return dims * std::log(context / (2 * std::numbers::pi * times)) / (2 * std::log(theta));
  };
  const double fast = pair_that_turns(rope.positive("beta_fast", 32));
  const double slow = pair_that_turns(rope.positive("beta_slow", 1));
  const bool whole = rope.flag("truncate", true);
  const double first = std::max(whole ? std::floor(fast) : fast, 0.);
  const double last = std::min(whole ? std::ceil(slow) : slow, dims - 1.);
  if (!(last > first)) rope.refuse("factor", "beta_fast and beta_slow leave no frequencies to blend");
  return [=](int pair, double frequency) {
    return std::lerp(frequency, frequency / factor, std::clamp((pair - first) / (last - first), 0., 1.));
  };
}

Scaling scaling_of(const Config& config, double theta, int dims) {
  const auto [type, rope] = variant_of(config);
  if (type == "llama3") return llama3_scaling(*rope);
  if (type == "yarn") return yarn_scaling(*rope, original_context(config), theta, dims);
  if (type == "divided") {  // how a GGUF file stores Llama 3's scaling
    const std::vector<double> divisors = rope->positives("divisors");
    if (std::ssize(divisors) != dims / 2) rope->refuse("divisors", "there must be one for each rotating pair");
    return [=](int pair, double frequency) { return frequency / divisors[pair]; };
  }
  const double factor = type == "linear" ? rope->positive("factor") : 1;
  return [=](int, double frequency) { return frequency / factor; };
}

}  // namespace

std::vector<float> rope_frequencies(const Config& config, int head_dim, double rotary_share) {
  const double theta = holder_of(config, "rope_theta").positive("rope_theta", 10'000);
  constexpr std::string_view kShare = "partial_rotary_factor";
  const Config holder = holder_of(config, kShare);
  const double share = holder.positive(kShare, rotary_share);
  const int dims = share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (dims == 0 || dims % 2 != 0) holder.refuse(kShare, "an even number of a head's dimensions must rotate");

  const Scaling scaled = scaling_of(config, theta, dims);
  std::vector<float> frequencies(dims / 2);
  for (int j = 0; j < dims / 2; ++j) frequencies[j] = static_cast<float>(scaled(j, std::pow(theta, -2.0 * j / dims)));
  return frequencies;
}

float rope_gain(const Config& config) {
  const Variant variant = variant_of(config);
  if (variant.type != "yarn") return 1;
  const Config& rope = *variant.settings;
  const auto length = [&](double slope) { return 1 + 0.1 * slope * std::log(std::max(rope.positive("factor"), 1.)); };
  const bool sloped = rope.has("mscale") && rope.has("mscale_all_dim");
  const double usual = sloped ? length(rope.positive("mscale")) / length(rope.positive("mscale_all_dim")) : length(1);
  return static_cast<float>(std::pow(rope.positive("attention_factor", usual), 2));
}

int rope_positions(const Config& config) {
  const auto [type, rope] = variant_of(config);
  const double stretched = type == "yarn" ? original_context(config) * rope->positive("factor") : 0;
  return static_cast<int>(std::clamp<double>(stretched, config.size("max_position_embeddings"), Config::kMaxSize));
}

}  // namespace sluice::nn
