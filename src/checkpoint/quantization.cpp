#include "checkpoint/quantization.h"

#include <algorithm>
#include <map>

namespace sluice {
namespace {

using enum ModuleSet::Syntax;

constexpr std::string_view kSupported = "Sluice runs NVFP4, FP8 and unquantised weights; use such a release";

void check_nvfp4_group(const Config& config) {
  if (config.size("group_size", kNvfp4Group) != kNvfp4Group) config.refuse("group_size", "NVFP4 has groups of 16");
}

WeightFormat fp8_format(const Config& config, std::string_view block_key) {
  if (!config.has(block_key)) return WeightFormat::fp8;
  if (config.integers(block_key) != std::vector{kFp8Block, kFp8Block}) {
    config.refuse(block_key, "Sluice supports only blocks of [128, 128]");
  }
  return WeightFormat::fp8_block;
}

WeightFormat compressed_tensors_format(const Config& weights) {
  if (weights.text("type") != "float") weights.refuse("type", kSupported);
  if (!weights.flag("symmetric", true)) weights.refuse("symmetric", kSupported);
  if (weights.count("num_bits") == 8) {
    weights.choice("strategy", {"tensor", "channel", "block"});
    return fp8_format(weights, "block_structure");
  }
  if (weights.count("num_bits") != 4) weights.refuse("num_bits", kSupported);
  weights.choice("strategy", {"tensor_group"});
  check_nvfp4_group(weights);
  return WeightFormat::nvfp4;
}

Quantization read_compressed_tensors(const Config& config) {
  config.forbid("transform_config");
  if (config.has("sparsity_config")) config.child("sparsity_config").choice("format", {"dense"});
  Quantization result{.ignored = {config.texts("ignore"), compressed_tensors}};
  if (!config.has("config_groups")) return result;
  for (const auto& [name, group] : config.child("config_groups").children()) {
    if (!group.has("weights")) continue;
    result.groups.push_back(
        {compressed_tensors_format(group.child("weights")), {group.texts("targets"), compressed_tensors}});
  }
  return result;
}

WeightFormat modelopt_format(const Config& config) {
  if (config.choice("quant_algo", {"NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"}).starts_with("FP8")) {
    return WeightFormat::fp8;
  }
  check_nvfp4_group(config);
  return WeightFormat::nvfp4;
}

Quantization read_modelopt(const Config& config) {
  Quantization result{.ignored = {config.texts(config.has("ignore") ? "ignore" : "exclude_modules"), glob}};
  if (!config.has("quant_algo")) return result;
  std::map<WeightFormat, std::vector<std::string>> modules;
  if (config.text("quant_algo") == "MIXED_PRECISION") {
    for (const auto& [name, layer] : config.child("quantized_layers").children()) {
      modules[modelopt_format(layer)].push_back(name);
    }
  } else {
    modules[modelopt_format(config)] = {"*"};
  }
  for (const auto& [format, names] : modules) result.groups.push_back({format, {names, glob}});
  return result;
}

Quantization read_fp8(const Config& config) {
  config.choice("fmt", {"e4m3"});
  std::vector<std::string> ignored =
      config.texts(config.has("ignored_layers") ? "ignored_layers" : "modules_to_not_convert");
  ignored.emplace_back("lm_head");  // this method never converts it, listed or not
  return {.groups = {{fp8_format(config, "weight_block_size"), {{"*"}, glob}}}, .ignored = {ignored, glob}};
}

}  // namespace

std::optional<WeightFormat> Quantization::format_of(const std::string& module) const {
  if (ignored.contains(module)) return std::nullopt;
  for (const Group& group : groups) {
    if (group.modules.contains(module)) return group.format;
  }
  return std::nullopt;
}

bool Quantization::uses(WeightFormat format) const {
  return std::ranges::any_of(groups, [&](const Group& group) { return group.format == format; });
}

Quantization read_quantization(const std::filesystem::path& folder, const Config& config) {
  constexpr std::string_view kKey = "quantization_config";
  const Config holder = config.has(kKey) ? config : text_config(config);
  if (holder.is_empty(kKey)) {
    const std::filesystem::path side_file = folder / "hf_quant_config.json";
    return exists(side_file) ? read_modelopt(Config(side_file).child("quantization")) : Quantization{};
  }
  const Config scheme = holder.child(kKey);
  const std::string method = scheme.text("quant_method", scheme.has("quant_algo") ? "modelopt" : "");
  if (method == "compressed-tensors") return read_compressed_tensors(scheme);
  if (method.starts_with("modelopt")) return read_modelopt(scheme);
  if (method == "fp8") return read_fp8(scheme);
  scheme.refuse("quant_method", kSupported);
}

}  // namespace sluice
