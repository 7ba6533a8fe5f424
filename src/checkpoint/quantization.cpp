#include "checkpoint/quantization.h"

#include <algorithm>
#include <map>

#include "base/ascii.h"
#include "tensor/coding.h"

namespace sluice {
namespace {

using enum ModuleSet::Syntax;
using Scheme = Quantization::Scheme;
using Children = std::vector<std::pair<std::string, Config>>;

constexpr std::string_view kSupported =
    "Sluice runs NVFP4, MXFP4, FP8, AWQ, GPTQ, int4, int8 and GGUF; use such a release";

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

Scheme integer_scheme(const Config& config, std::string_view bits_key, bool symmetric) {
  const int bits = config.count(bits_key, 4);
  if (bits != 4 && bits != 8) config.refuse(bits_key, "Sluice supports integers of 4 or 8 bits");
  const std::vector<int> group = config.integers("group_size");
  Scheme scheme{.group_cols = group.empty() ? 0 : std::max(group.front(), 0)};
  if (scheme.group_cols % kChunkCols != 0) config.refuse("group_size", "it must be -1 or a multiple of 32");
  scheme.format = bits == 4 ? (symmetric ? WeightFormat::int4 : WeightFormat::uint4)
                            : (symmetric ? WeightFormat::int8 : WeightFormat::uint8);
  return scheme;
}

Scheme compressed_tensors_weights(const Config& weights) {
  if (weights.choice("type", {"int", "float"}) == "int") {
    weights.choice("strategy", {"group", "channel", "tensor"});
    return integer_scheme(weights, "num_bits", weights.flag("symmetric", true));
  }
  if (!weights.flag("symmetric", true)) weights.refuse("symmetric", kSupported);
  if (weights.count("num_bits") == 8) {
    weights.choice("strategy", {"tensor", "channel", "block"});
    return {fp8_format(weights, "block_structure")};
  }
  if (weights.count("num_bits") != 4) weights.refuse("num_bits", kSupported);
  if (weights.choice("strategy", {"tensor_group", "group"}) == "group") {
    if (weights.size("group_size") != kChunkCols) weights.refuse("group_size", "MXFP4 has groups of 32");
    return {WeightFormat::mxfp4};
  }
  check_nvfp4_group(weights);
  return {WeightFormat::nvfp4};
}

// Any other rounding is left out, which only brings the results nearer to the unquantised model's.
InputRounding compressed_tensors_rounding(const Config& group) {
  if (!group.has("input_activations")) return InputRounding::none;
  const Config input = group.child("input_activations");
  if (input.text("type", "int") != "float" || input.count("num_bits", 8) != 8) return InputRounding::none;
  if (!input.flag("dynamic", false)) return InputRounding::fp8_static;
  if (input.text("strategy", "token") != "group") return InputRounding::fp8_token;
  return input.size("group_size") == kFp8Block ? InputRounding::fp8_token_block : InputRounding::none;
}

Quantization read_compressed_tensors(const Config& config) {
  config.forbid("transform_config");
  if (config.has("sparsity_config")) config.child("sparsity_config").choice("format", {"dense"});
  Quantization result{.ignored = {config.texts("ignore"), compressed_tensors}};
  if (!config.has("config_groups")) return result;
  for (const auto& [name, group] : config.child("config_groups").children()) {
    if (!group.has("weights")) continue;
    Scheme scheme = compressed_tensors_weights(group.child("weights"));
    if (scheme.format == WeightFormat::fp8 || scheme.format == WeightFormat::fp8_block)
      scheme.input_rounding = compressed_tensors_rounding(group);
    result.groups.push_back({scheme, {group.texts("targets"), compressed_tensors}});
  }
  return result;
}

Scheme modelopt_scheme(const Config& config) {
  const std::string algorithm =
      config.choice("quant_algo", {"NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"});
  if (algorithm == "FP8") return {WeightFormat::fp8, InputRounding::fp8_static};
  if (algorithm.starts_with("FP8")) return {WeightFormat::fp8, InputRounding::fp8_token};
  check_nvfp4_group(config);
  return {WeightFormat::nvfp4};
}

Quantization read_modelopt(const Config& config) {
  Quantization result{.ignored = {config.texts(config.has("ignore") ? "ignore" : "exclude_modules"), glob}};
  if (!config.has("quant_algo")) return result;
  std::map<Scheme, std::vector<std::string>> modules;
  if (config.text("quant_algo") == "MIXED_PRECISION") {
    for (const auto& [name, layer] : config.child("quantized_layers").children()) {
      modules[modelopt_scheme(layer)].push_back(name);
    }
  } else {
    modules[modelopt_scheme(config)] = {"*"};
  }
  for (const auto& [scheme, names] : modules) result.groups.push_back({scheme, {names, glob}});
  return result;
}

Quantization read_fp8(const Config& config) {
  config.choice("fmt", {"e4m3"});
  std::vector<std::string> ignored =
      config.texts(config.has("ignored_layers") ? "ignored_layers" : "modules_to_not_convert");
  ignored.emplace_back("lm_head");  // this method never converts it, listed or not
  Scheme scheme{fp8_format(config, "weight_block_size"), InputRounding::fp8_static};
  if (config.choice("activation_scheme", {"dynamic", "static"}) == "dynamic") {
    scheme.input_rounding =
        scheme.format == WeightFormat::fp8 ? InputRounding::fp8_token : InputRounding::fp8_token_block;
  }
  return {.groups = {{scheme, {{"*"}, glob}}}, .ignored = {ignored, glob}};
}

// gpt-oss's method, which converts the experts alone.
Quantization read_mxfp4() { return {.groups = {{{WeightFormat::mxfp4}, {{"*.experts.*"}, glob}}}}; }

// An entry of modules_to_not_convert is any part of a name.
Quantization read_awq(const Config& config) {
  if (lower_case(config.text("version", "gemm")) != "gemm") config.refuse("version", "Sluice supports only gemm");
  if (config.count("bits", 4) != 4) config.refuse("bits", "AWQ has 4");
  if (!config.flag("zero_point", true)) config.refuse("zero_point", "Sluice supports only AWQ with zero points");
  std::vector<std::string> ignored{"lm_head"};
  for (const std::string& part : config.texts("modules_to_not_convert")) ignored.push_back("*" + part + "*");
  return {.groups = {{integer_scheme(config, "bits", false), {{"*"}, glob}}}, .ignored = {ignored, glob}};
}

// The keys of `dynamic` are regular expressions. After "-:" they leave modules out; otherwise they change settings.
Quantization read_gptq(const Config& config) {
  const std::string_view format_key = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  Quantization result{.gptq_v2 = config.choice(format_key, {"gptq", "gptq_v2"}) == "gptq_v2"};
  Scheme usual = integer_scheme(config, "bits", config.flag("sym", true));
  usual.act_order = config.flag("desc_act", false) && usual.group_cols != 0 && !config.flag("static_groups", false);
  std::vector<std::string> ignored;
  if (!config.flag("lm_head", false)) ignored.emplace_back("lm_head");
  for (const auto& [pattern, changes] : config.is_empty("dynamic") ? Children() : config.child("dynamic").children()) {
    const std::string entry = "re:" + pattern.substr(pattern.starts_with("-:") || pattern.starts_with("+:") ? 2 : 0);
    if (pattern.starts_with("-:")) {
      ignored.push_back(entry);
      continue;
    }
    Scheme scheme = integer_scheme(changes.has("bits") ? changes : config, "bits",
                                   changes.flag("sym", !has_zero_points(usual.format)));
    scheme.group_cols = changes.has("group_size") ? integer_scheme(changes, "bits", true).group_cols : usual.group_cols;
    scheme.act_order = changes.flag("desc_act", usual.act_order);
    result.groups.push_back({scheme, {{entry}, compressed_tensors}});
  }
  result.groups.push_back({usual, {{"*"}, glob}});
  result.ignored = {ignored, compressed_tensors};
  return result;
}

Quantization with_method(Quantization quantization, std::string method) {
  if (!quantization.groups.empty()) quantization.method = std::move(method);
  return quantization;
}

}  // namespace

std::optional<Scheme> Quantization::scheme_of(const std::string& module) const {
  if (ignored.contains(module)) return std::nullopt;
  for (const Group& group : groups) {
    if (group.modules.contains(module)) return group.scheme;
  }
  return std::nullopt;
}

std::optional<Scheme> Quantization::scheme_of(const std::string& module, WeightFormat format) const {
  std::optional<Scheme> any;
  for (const Group& group : groups) {
    if (group.scheme.format != format) continue;
    if (group.modules.contains(module)) return group.scheme;
    any = any.value_or(group.scheme);
  }
  return any;
}

bool Quantization::uses(WeightFormat format) const {
  return std::ranges::any_of(groups, [&](const Group& group) { return group.scheme.format == format; });
}

Quantization read_quantization(const std::filesystem::path& folder, const Config& config) {
  constexpr std::string_view kKey = "quantization_config";
  const Config holder = config.has(kKey) ? config : text_config(config);
  if (holder.is_empty(kKey)) {
    const std::filesystem::path side_file = folder / "hf_quant_config.json";
    return exists(side_file) ? with_method(read_modelopt(Config(side_file).child("quantization")), "modelopt")
                             : Quantization{};
  }
  const Config scheme = holder.child(kKey);
  const std::string method = lower_case(scheme.text("quant_method", scheme.has("quant_algo") ? "modelopt" : ""));
  if (method == "compressed-tensors") return with_method(read_compressed_tensors(scheme), method);
  if (method.starts_with("modelopt")) return with_method(read_modelopt(scheme), "modelopt");
  if (method == "fp8") return with_method(read_fp8(scheme), method);
  if (method == "mxfp4") return with_method(read_mxfp4(), method);
  if (method == "awq") return with_method(read_awq(scheme), method);
  if (method == "gptq") return with_method(read_gptq(scheme), method);
  scheme.refuse("quant_method", kSupported);
}

}  // namespace sluice
