#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/module_set.h"
#include "tensor/matrix.h"

namespace sluice {

// What a checkpoint's configs say about the formats of its linear modules.
struct Quantization {
  struct Scheme {
    WeightFormat format = WeightFormat::nvfp4;
    InputRounding input_rounding = InputRounding::none;
    int group_cols = 128;    // of an integer format, or 0 for whole rows
    bool act_order = false;  // its groups are not runs of neighbouring columns

    auto operator<=>(const Scheme&) const = default;
  };

  struct Group {
    Scheme scheme;
    ModuleSet modules;
  };

  std::string method;         // awq, gptq, compressed-tensors, modelopt, fp8 or mxfp4; empty with `groups`
  bool gptq_v2 = false;       // zero points are stored as they are
  std::vector<Group> groups;  // empty if nothing is quantised; the first that holds a module decides
  ModuleSet ignored;

  // Nothing for a module that is not quantised.
  std::optional<Scheme> scheme_of(const std::string& module) const;

  // The scheme of a module that is stored in `format`, or nothing if no group has that format. Configs name modules
  // loosely, so any group of the format serves where none holds the module.
  std::optional<Scheme> scheme_of(const std::string& module, WeightFormat format) const;
  bool uses(WeightFormat format) const;
};

// Reads `config`'s quantization_config, or ModelOpt's hf_quant_config.json. Refuses a scheme that has no kernels.
Quantization read_quantization(const std::filesystem::path& folder, const Config& config);

}  // namespace sluice
