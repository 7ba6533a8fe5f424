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
  struct Group {
    WeightFormat format = WeightFormat::nvfp4;
    ModuleSet modules;
  };

  std::vector<Group> groups;  // empty if nothing is quantised; the first that holds a module decides
  ModuleSet ignored;

  // Nothing for a module that is not quantised.
  std::optional<WeightFormat> format_of(const std::string& module) const;
  bool uses(WeightFormat format) const;
};

// Reads `config`'s quantization_config, or ModelOpt's hf_quant_config.json. Refuses a scheme that has no kernels.
Quantization read_quantization(const std::filesystem::path& folder, const Config& config);

}  // namespace sluice
