#include "nn/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <string>

namespace sluice::nn {
namespace {

using Scaling = std::function<double(int pair, double frequency)>;

// A setting lies in the older rope_scaling, in rope_parameters, in its child for a kind of layer, or beside them.
class Settings {
 public:
  Settings(const Config& config, bool local) : model(config) {
    const char* kind = local ? "sliding_attention" : "full_attention";
    const bool by_kind = !config.is_empty("rope_parameters") && config.child("rope_parameters").has(kind);
    if (!local && !config.is_empty("rope_scaling")) holders_.push_back(config.child("rope_scaling"));
    if (!config.is_empty("rope_parameters")) {
      holders_.push_back(by_kind ? config.child("rope_parameters").child(kind) : config.child("rope_parameters"));
    }
    const bool older_local = local && !by_kind;
    const bool own_base = local && config.has("rope_local_base_freq") && !(by_kind && scaling().has("rope_theta"));
    const char* base = own_base ? "rope_local_base_freq" : "rope_theta";
    theta = of(base).positive(base, 10'000);
    if (holders_.empty() || older_local) return;
    type = scaling().choice(
        scaling().has("rope_type") ? "rope_type" : "type",
        {"default", "linear", "dynamic", "llama3", "yarn", "longrope", "su", "proportional", "divided"});
    // Phi-3 has had three names for it.
    if (type == "su" || (type == "yarn" && scaling().has("long_factor"))) type = "longrope";
  }

  const Config& of(std::string_view key) const {
    const auto holder = std::ranges::find_if(holders_, [&](const Config& each) { return each.has(key); });
    return holder == holders_.end() ? model : *holder;
  }

  const Config& scaling() const { return holders_.front(); }

  double original_context() const {
    constexpr std::string_view kKey = "original_max_position_embeddings";
    return of(kKey).size(kKey, model.size("max_position_embeddings"));
  }

  const Config& model;
  std::string type = "default";
  double theta = 0;

 private:
  std::vector<Config> holders_;
};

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

Scaling divided_by(const Config& rope, std::string_view key, int dims) {
  const std::vector<double> divisors = rope.positives(key);
  if (std::ssize(divisors) != dims / 2) rope.refuse(key, "there must be one for each rotating pair");
  return [=](int pair, double frequency) { return frequency / divisors[pair]; };
}

Scaling scaling_of(const Settings& rope, int dims, int context) {
  if (rope.type == "llama3") return llama3_scaling(rope.scaling());
  if (rope.type == "yarn") return yarn_scaling(rope.scaling(), rope.original_context(), rope.theta, dims);
  if (rope.type == "divided") return divided_by(rope.scaling(), "divisors", dims);  // Llama 3's, in a GGUF file
  if (rope.type == "longrope") {
    // Cached keys cannot change their frequencies as a sequence grows, so the longest context decides, as in vLLM.
    const bool stretched =
        (context > 0 ? context : rope.model.size("max_position_embeddings")) > rope.original_context();
    return divided_by(rope.scaling(), stretched ? "long_factor" : "short_factor", dims);
  }
  if (rope.type == "dynamic") {  // which acts only beyond the model's context
    rope.scaling().forbid("alpha");
    if (context > rope.model.size("max_position_embeddings")) {
      rope.model.refuse("max_position_embeddings", "Sluice does not serve a longer context by dynamic RoPE scaling");
    }
  }
  const double factor = rope.type == "linear"         ? rope.scaling().positive("factor")
                        : rope.type == "proportional" ? rope.scaling().positive("factor", 1)
                                                      : 1;
  return [=](int, double frequency) { return frequency / factor; };
}

double yarn_length(const Config& rope, double slope) {
  return 1 + 0.1 * slope * std::log(std::max(rope.positive("factor"), 1.));
}

// Of the rotated part of a query or key.
double length_of(const Settings& settings) {
  if (settings.type != "yarn" && settings.type != "longrope") return 1;
  const Config& rope = settings.scaling();
  if (rope.has("attention_factor")) return rope.positive("attention_factor");
  if (settings.type == "longrope") {
    for (const char* key : {"short_mscale", "long_mscale"}) rope.forbid(key);
    const double original = settings.original_context();
    const double factor = rope.positive("factor", settings.model.size("max_position_embeddings") / original);
    return std::sqrt(1 + std::log(std::max(factor, 1.)) / std::log(std::max(original, 2.)));
  }
  if (!rope.has("mscale") || !rope.has("mscale_all_dim")) return yarn_length(rope, 1);
  return yarn_length(rope, rope.positive("mscale")) / yarn_length(rope, rope.positive("mscale_all_dim"));
}

// The three take turns, until height and width have had their sections.
std::vector<uint8_t> interleaved_axes(const Settings& rope, std::vector<int> sections, int pairs) {
  const Config& holder = rope.of("mrope_section");
  if (holder.has("mrope_section")) sections = holder.integers("mrope_section");
  if (sections.size() != 3) holder.refuse("mrope_section", "it must have three numbers");
  if (!holder.flag("mrope_interleaved", true)) holder.refuse("mrope_interleaved", "this family interleaves them");
  std::vector<uint8_t> axes(pairs);
  for (int j = 0; j < pairs; ++j) axes[j] = j / 3 < sections[j % 3] ? j % 3 : 0;
  return axes;
}

}  // namespace

Rope Rope::from(const Config& config, int head_dim, const Variant& variant) {
  const Settings settings(config, variant.local);
  constexpr std::string_view kShare = "partial_rotary_factor";
  const double share = settings.of(kShare).positive(kShare, variant.share);
  const int turning = share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (turning == 0 || turning % 2 != 0) {
    settings.of(kShare).refuse(kShare, "an even number of a head's dimensions must rotate");
  }

  // Proportional RoPE has the pairs and frequencies of a whole head, and stops the slow ones.
  const int dims = settings.type == "proportional" ? head_dim : turning;
  const Scaling scaled = scaling_of(settings, dims, variant.context);
  Rope rope{.frequencies = std::vector<float>(dims / 2), .gain = static_cast<float>(std::pow(length_of(settings), 2))};
  for (int j = 0; j < turning / 2; ++j) {
    rope.frequencies[j] = static_cast<float>(scaled(j, std::pow(settings.theta, -2.0 * j / dims)));
  }
  if (!variant.sections.empty()) rope.axes = interleaved_axes(settings, variant.sections, dims / 2);
  if (settings.type != "default" && settings.scaling().has("mscale_all_dim")) {
    const double length = yarn_length(settings.scaling(), settings.scaling().positive("mscale_all_dim"));
    rope.score_gain = static_cast<float>(length * length);
  }
  return rope;
}

int rope_positions(const Config& config) {
  const Settings rope(config, false);
  const double stretched = rope.type == "yarn" ? rope.original_context() * rope.scaling().positive("factor") : 0;
  return static_cast<int>(std::clamp<double>(stretched, config.size("max_position_embeddings"), Config::kMaxSize));
}

std::pair<float, int> query_growth(const Config& config) {
  constexpr std::string_view kKey = "llama_4_scaling_beta";
  const Settings rope(config, false);
  if (!rope.of(kKey).has(kKey) || rope.of(kKey).equals(kKey, "0")) return {};
  return {rope.of(kKey).positive(kKey), rope.original_context()};
}

}  // namespace sluice::nn
