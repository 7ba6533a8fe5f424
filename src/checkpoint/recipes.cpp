#include "checkpoint/recipes.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/at_load.h"

namespace sluice {

Recipe::Recipe(std::string_view name, const Config& config)
    : mixed_(name == "q4_k_m"),
      layers_(text_config(config).count("num_hidden_layers")),
      tied_(config.flag("tie_word_embeddings", text_config(config).flag("tie_word_embeddings", false))) {
  const auto* first_gguf = &kWeightFormatNames[static_cast<size_t>(WeightFormat::q4_0)];
  const auto* type = std::find(first_gguf, kWeightFormatNames.end(), mixed_ ? "q4_k" : name);
  if (type != kWeightFormatNames.end()) {
    scheme_ = {static_cast<WeightFormat>(type - kWeightFormatNames.begin())};
  } else if (name == "awq" || name == "gptq") {
    scheme_ = {name == "awq" ? WeightFormat::uint4 : WeightFormat::int4};
  } else if (name == "fp8") {
    scheme_ = {WeightFormat::fp8, InputRounding::fp8_token};
  } else if (name != "nvfp4") {
    fail("--quantization {} is unknown; dummy weights can be fp8, nvfp4, awq, gptq, q4_k_m, {}", name,
         join({first_gguf, kWeightFormatNames.end()}, ", "));
  }
}

// As llama-quantize chooses: the head, and values and down projections in the outer eighths and every third layer.
bool Recipe::gets_more_bits(const std::string& module, const MatrixSpec& spec) const {
  if (module.ends_with("lm_head") || (tied_ && spec.use == MatrixUse::embedding)) return true;
  if (!module.ends_with("v_proj") && !module.ends_with("in_proj_qkv") && !module.ends_with("down_proj")) return false;
  const size_t digit = module.find_first_of("0123456789");
  const int layer = digit == std::string::npos ? 0 : std::stoi(module.substr(digit));
  return layer < layers_ / 8 || layer >= 7 * layers_ / 8 || (layer - layers_ / 8) % 3 == 2;
}

std::optional<Quantization::Scheme> Recipe::scheme_of(const std::string& module, const MatrixSpec& spec) const {
  if (scheme_.format < WeightFormat::q4_0)
    return takes_quantization(module, spec) ? std::optional(scheme_) : std::nullopt;
  if (spec.use == MatrixUse::router || is_of_vision_tower(module)) return std::nullopt;
  const bool more_bits = mixed_ && gets_more_bits(module, spec);
  const WeightFormat format = more_bits ? WeightFormat::q6_k : scheme_.format;
  if (spec.cols % stored_block(format).cols == 0) return {{format}};
  return {{more_bits ? WeightFormat::q8_0 : WeightFormat::q5_0}};
}

}  // namespace sluice
